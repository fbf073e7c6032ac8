//go:build unported

package rpc

func TestBadInput(t *testing.T) {
	r := newRig(t, memDevice)
	for field, cfg := range map[string]Config{
		"Credits": {Credits: 2049}, "Inline": {Inline: 1500}, "MaxPayload": {MaxPayload: -1},
		"MaxMemory": {MaxMemory: -1}, "ReplyCache": {ReplyCache: -1},
		"Auth": {Auth: &AuthSys{Groups: make([]uint32, 17)}}, "TOS": {Transport: &transport.Config{TOS: 256}},
	} {
		_, err := Dial(r.ctx(), r.addr, &cfg)
		require.ErrorContains(t, err, "Config."+field)
		_, err = Listen(r.addr, &r.mux, &cfg)
		require.ErrorContains(t, err, "Config."+field)
	}
	_, err := Listen(r.addr, nil, nil)
	require.ErrorContains(t, err, "Mux")
	_, err = Dial(r.ctx(), r.addr, r.config(Config{}))
	require.Error(t, err, "nobody listens")
	require.Panics(t, func() { r.mux.Handle(procEcho, echo) })
	_, err = NewBuffer(0)
	require.Error(t, err)

	c := r.start()
	require.ErrorContains(t, c.Do(r.ctx(), &Call{MaxResults: -1}), "MaxResults")
	require.ErrorContains(t, c.Do(r.ctx(), &Call{Auth: &AuthSys{Machine: strings.Repeat("m", 256)}}), "AUTH_SYS")
	_, err = transport.Dial(r.ctx(), r.addr, &r.links)
	require.ErrorIs(t, err, transport.ErrForeignPeer)
}
