//go:build linux

package nfstest

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport/rpc"
)

// startNFSD exports /export over RDMA and TCP until the guest powers off.
//
//nolint:misspell // the name of a program
const startNFSD = `
mkdir -p /export /var/lib/nfs /run/rpcbind
ln -s /run /var/run
: >/var/lib/nfs/etab
: >/var/lib/nfs/rmtab
echo '_rpc:x:101:101::/:/bin/false' >>/etc/passwd
for name in tcp:6:tpi_cots_ord udp:17:tpi_clts; do
	set -- $(echo "$name" | tr : ' ')
	echo "$1 $2" >>/etc/protocols
	echo "sunrpc 111/$1 portmapper" >>/etc/services
	echo "$1 $3 v inet $1 - -" >>/etc/netconfig
done
echo 'local tpi_cots_ord - loopback - - -' >>/etc/netconfig
mount -t tmpfs none /export
mount -t nfsd none /proc/fs/nfsd
rpcbind
exportfs -i -o rw,fsid=7,insecure,no_root_squash,no_subtree_check "$IP:/export"
rpc.mountd --port 20048
cd /proc/fs/nfsd
echo $((1 << 20)) >max_block_size
echo -4 >versions
echo rdma 20049 >portlist
echo tcp 2049 >portlist
echo 8 >threads
`

// nfsClient is as much of an NFSv3 client as the test needs.
type nfsClient struct {
	*rpc.Client
	ctx  context.Context
	root []byte
}

func dialTCP(t *testing.T, port string) *rpc.Client {
	conn, err := net.Dial("tcp", net.JoinHostPort(*guestIP, port))
	require.NoError(t, err)
	c, err := rpc.NewClient(conn, &rpc.Config{Auth: &rpc.AuthSys{Machine: "guest"}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	return c
}

func mountRoot(t *testing.T) []byte {
	mnt := rpc.Proc{Program: mountProgram, Version: 3, Procedure: mountMnt}
	results, err := dialTCP(t, "20048").Call(t.Context(), mnt, encoder{}.opaque([]byte("/export")))
	require.NoError(t, err)
	d := decoder(results)
	require.Zero(t, d.word(), "the status of MNT")
	return d.opaque()
}

// do returns the results that follow a good status.
func (c *nfsClient) do(call *rpc.Call) (decoder, error) {
	if err := c.Do(c.ctx, call); err != nil {
		return nil, err
	}
	d := decoder(call.Results)
	if status := d.word(); status != statusOK {
		return nil, fmt.Errorf("%v: NFS status %d", call.Proc, status)
	}
	return d, nil
}

// create makes an empty file behind the server's back, and looks it up.
func (c *nfsClient) create(t *testing.T, name string) []byte {
	require.NoError(t, os.WriteFile("/export/"+name, nil, 0o600))
	d, err := c.do(&rpc.Call{Proc: nfsProc(nfsLookup), Args: encoder{}.opaque(c.root).opaque([]byte(name))})
	require.NoError(t, err)
	return d.opaque()
}

func (c *nfsClient) write(file []byte, offset int, data []byte) error {
	args := encoder{}.opaque(file).hyper(uint64(offset)).words(uint32(len(data)), fileSync)
	d, err := c.do(&rpc.Call{Proc: nfsProc(nfsWrite), Args: args, Data: data, Idempotent: true})
	if err != nil {
		return err
	}
	d.optional(24)
	d.optional(attrSize)
	if n := int(d.word()); n != len(data) {
		return fmt.Errorf("wrote %d of %d bytes", n, len(data))
	}
	return nil
}

func (c *nfsClient) read(file []byte, offset int, into []byte) ([]byte, error) {
	args := encoder{}.opaque(file).hyper(uint64(offset)).words(uint32(len(into)))
	call := rpc.Call{Proc: nfsProc(nfsRead), Args: args, Into: into, Idempotent: true}
	_, err := c.do(&call)
	return call.ResultData, err
}

// list returns the names in the root, and the size of the largest reply.
func (c *nfsClient) list(t *testing.T) (names []string, largest int) {
	const most = 64 << 10
	for cookie, verifier, eof := uint64(0), uint64(0), false; !eof; {
		args := encoder{}.opaque(c.root).hyper(cookie).hyper(verifier).words(most, most)
		call := rpc.Call{Proc: nfsProc(nfsReaddirplus), Args: args, MaxResults: most + 4}
		d, err := c.do(&call)
		require.NoError(t, err)
		d.optional(attrSize)
		for verifier = d.hyper(); d.word() != 0; {
			d.hyper()
			names, cookie = append(names, string(d.opaque())), d.hyper()
			if d.optional(attrSize); d.word() != 0 {
				d.opaque()
			}
		}
		eof, largest = d.word() != 0, max(largest, len(call.Results))
	}
	return names, largest
}

func requireExported(t *testing.T, name string, want []byte) {
	got, err := os.ReadFile("/export/" + name)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "%s has %d bytes, which are not the %d written", name, len(got), len(want))
}

func TestClientAgainstKernelServer(t *testing.T) {
	requireGuest(t)
	shell(t, startNFSD)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	client, err := rpc.Dial(ctx, "rdma://"+net.JoinHostPort(*guestIP, "20049"), &rpc.Config{
		Auth: &rpc.AuthSys{Machine: "guest"}, ResendTimeout: 10 * time.Second,
	})
	require.NoError(t, err)
	defer client.Close()
	c := &nfsClient{Client: client, ctx: ctx, root: mountRoot(t)}

	t.Run("NULL and GETATTR", func(t *testing.T) {
		results, err := c.Call(ctx, nfsProc(nfsNull), nil)
		require.NoError(t, err)
		require.Empty(t, results)
		require.True(t, c.Stats().Foreign)

		file := c.create(t, "sized")
		require.NoError(t, os.Truncate("/export/sized", 12345))
		d, err := c.do(&rpc.Call{Proc: nfsProc(nfsGetattr), Args: encoder{}.opaque(file)})
		require.NoError(t, err)
		require.EqualValues(t, typeFile, d.word())
		d.take(16)
		require.EqualValues(t, 12345, d.hyper())
	})

	t.Run("errors", func(t *testing.T) {
		_, err := c.Call(ctx, rpc.Proc{Program: 0x20000001, Version: 1}, nil)
		require.ErrorIs(t, err, rpc.ErrProgramUnavailable)
		_, err = c.Call(ctx, nfsProc(99), nil)
		require.ErrorIs(t, err, rpc.ErrProcedureUnavailable)
		_, err = c.Call(ctx, nfsProc(nfsGetattr), nil)
		require.ErrorIs(t, err, rpc.ErrGarbageArgs)
		_, err = c.Call(ctx, rpc.Proc{Program: nfsProgram, Version: 9}, nil)
		require.ErrorAs(t, err, new(*rpc.VersionError))
	})

	t.Run("WRITE and READ", func(t *testing.T) {
		buffer, err := rpc.NewBuffer(2 << 20)
		require.NoError(t, err)
		defer buffer.Close()
		for _, size := range []int{1, 3, 3900, 3990, 4096, 4097, 1<<20 - 1, 1 << 20} {
			for kind, memory := range map[string][]byte{"bounced": make([]byte, 2<<20), "direct": buffer.Bytes()} {
				name, data := fmt.Sprint(kind, size), random(byte(size), size)
				file := c.create(t, name)
				require.NoError(t, c.write(file, 0, append(memory[:0], data...)), name)
				requireExported(t, name, data)
				for _, ask := range []int{size, 1 << 20} { // the second ends early
					clear(memory)
					got, err := c.read(file, 0, memory[1<<20:][:ask])
					require.NoError(t, err, name)
					require.True(t, bytes.Equal(data, got), name)
				}
			}
		}
	})

	t.Run("long call", func(t *testing.T) {
		file, data := c.create(t, "long"), random(1, 9001)
		args := encoder{}.opaque(file).hyper(0).words(uint32(len(data)), fileSync).opaque(data)
		_, err := c.do(&rpc.Call{Proc: nfsProc(nfsWrite), Args: args})
		require.NoError(t, err)
		requireExported(t, "long", data)
	})

	t.Run("READDIRPLUS", func(t *testing.T) {
		for i := range 400 {
			require.NoError(t, os.WriteFile(fmt.Sprint("/export/", strings.Repeat("n", i%50), i), nil, 0o600))
		}
		entries, err := os.ReadDir("/export")
		require.NoError(t, err)
		want := []string{".", ".."}
		for _, e := range entries {
			want = append(want, e.Name())
		}
		names, largest := c.list(t)
		require.ElementsMatch(t, want, names)
		require.Greater(t, largest, 32<<10, "it came in a Reply chunk")
		require.Zero(t, c.Stats().Reconnects)
	})

	t.Run("on TCP", func(t *testing.T) {
		c := &nfsClient{Client: dialTCP(t, "2049"), ctx: ctx, root: c.root}
		require.True(t, c.Stats().Foreign)
		var workers sync.WaitGroup
		for _, size := range []int{1, 4097, 16300, 1<<20 - 1, 1 << 20} {
			file, data := c.create(t, fmt.Sprint("tcp", size)), random(byte(size), size)
			workers.Go(func() {
				assert.NoError(t, c.write(file, 0, data))
				d, err := c.do(&rpc.Call{Proc: nfsProc(nfsRead), Args: encoder{}.opaque(file).hyper(0).words(uint32(size))})
				if assert.NoError(t, err) {
					d.optional(attrSize)
					d.take(8) // the count, and whether the file ends
					assert.True(t, bytes.Equal(data, d.opaque()), size)
				}
			})
		}
		workers.Wait()
		requireExported(t, "tcp4097", random(1, 4097))
	})

	t.Run("forced reconnects", func(t *testing.T) {
		const reconnects = 12
		var workers sync.WaitGroup
		for w, size := range []int{1, 4097, 1 << 20, 1 << 20} {
			name := fmt.Sprint("storm", w)
			file := c.create(t, name)
			workers.Go(func() {
				var want []byte
				for i := 0; c.Stats().Reconnects < reconnects; i++ {
					data := random(byte(w*64+i), size)
					if size > 4097 { // in mid-transfer
						time.AfterFunc(time.Duration(i%4)*10*time.Millisecond, c.Reconnect)
					}
					assert.NoError(t, c.write(file, len(want), data))
					got, err := c.read(file, len(want), make([]byte, size))
					if want = append(want, data...); !assert.NoError(t, err) || !assert.True(t, bytes.Equal(data, got), name) {
						return
					}
				}
				got, err := os.ReadFile("/export/" + name)
				assert.NoError(t, err)
				assert.True(t, bytes.Equal(want, got), name)
			})
		}
		workers.Wait()
		stats := c.Stats()
		require.Positive(t, stats.Resends)
		t.Logf("%d calls, %d reconnects, %d resends", stats.Calls, stats.Reconnects, stats.Resends)
	})
}
