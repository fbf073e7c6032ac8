//go:build unix

package differ

import "time"

// These are the subjects of observations.
const (
	theCall     = "the call"
	nextCall    = "the next call"
	anotherCall = "another client's call"
	theHandler  = "the handler"
	atClient    = "the client's connection"
	atServer    = "the server's connection"
)

// These are limits that a scenario means to outlast. Neither can end a Conn that has both its processes running.
var (
	shortTimeout = limits{PeerTimeout: 500 * time.Millisecond}
	shortWindow  = limits{ResumeWindow: 200 * time.Millisecond}
)

// These are all the ways in which xprt departs from TCP here.
var (
	deathIsReset = difference{theCall, Reset,
		"the kernel ends a dead process's TCP stream as if it had closed it; xprt gives io.EOF only after a Close"}
	waitsForClient = difference{atServer, expired,
		"a listener cannot tell a dead client from one that is redialing, so it waits out its ResumeWindow"}
	pauseExpires = difference{theCall, TimedOut,
		"a paused process's kernel keeps TCP alive, but to xprt it is silent: PeerTimeout and ResumeWindow run out"}
	absentAtClose = difference{theCall, Reset,
		"a client paused past PeerTimeout has no link, so a closing listener can give it neither the reply nor a port to resume at"}
)

// The stops with a silent client come first, because gRPC itself waits seconds for it to confirm them.
var scenarios = []scenario{
	{name: "server stopped while its client is paused and idle", script: func(p *play) {
		p.client.pause()
		p.server.stop()
		p.client.resume()
		p.note(atClient, p.client.ask(awaitClosed), closed)
		p.note(nextCall, p.client.call(), Refused)
	}},
	{name: "server stopped while its client is paused in mid-request", script: func(p *play) {
		p.hold(beginCall)
		p.client.pause()
		p.server.tell(stop)
		p.server.do(awaitUnlistened)
		p.server.tell(release)
		p.server.awaitExit()
		p.client.resume()
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},
	{name: "server stopped after a long pause of its client", differences: []difference{absentAtClose}, script: func(p *play) {
		p.hold(beginCall)
		p.client.pause()
		p.loseLink(p.server)
		p.server.do(release)
		p.note(theHandler, p.server.ask(awaitHandler), finished)
		p.server.stop()
		p.client.resume()
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},
	{name: "server stopped during a slow download", route: route{relayed: true, rate: 500_000}, replySize: 1_000_000, script: func(p *play) {
		p.hold(beginCall)
		p.server.tell(stop)
		p.server.do(awaitUnlistened)
		p.server.tell(release)
		p.server.awaitExit()
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},
	{name: "server stopped after its idle client was killed", script: func(p *play) {
		p.client.kill()
		p.server.stop()
		p.startServer(successor)
		p.note(anotherCall, p.startClient().call(), answeredBySuccessor)
	}},

	{name: "server killed when idle", script: func(p *play) {
		p.server.kill()
		p.note(atClient, p.client.ask(awaitClosed), closed)
		p.note(nextCall, p.client.call(), Refused)
	}},
	{name: "server killed in mid-request", differences: []difference{deathIsReset}, script: func(p *play) {
		p.hold(beginCall)
		p.server.kill()
		p.note(theCall, p.client.ask(awaitCall), HungUp)
		p.note(atClient, p.client.ask(awaitClosed), closed)
		p.note(nextCall, p.client.call(), Refused)
	}},
	{name: "server killed while paused", client: shortTimeout, differences: []difference{deathIsReset}, script: func(p *play) {
		p.hold(beginCall)
		p.server.pause()
		p.outlastLink(p.client)
		p.server.kill()
		p.note(theCall, p.client.ask(awaitCall), HungUp)
	}},

	{name: "server paused when idle", server: shortTimeout, client: shortTimeout, script: func(p *play) {
		p.server.pause()
		p.client.do(beginCall)
		p.outlastLink(p.client)
		p.server.resume()
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},
	{name: "server paused in mid-request", server: shortTimeout, client: shortTimeout, script: func(p *play) {
		p.hold(beginCall)
		p.server.pause()
		p.outlastLink(p.client)
		p.server.resume()
		p.server.do(release)
		p.note(theHandler, p.server.ask(awaitHandler), finished)
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},
	{name: "server paused past the window", client: shortWindow, differences: []difference{pauseExpires}, script: func(p *play) {
		p.hold(beginCall)
		p.server.pause()
		p.outlastWindow(p.client)
		p.server.resume()
		p.server.do(release)
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},

	{name: "server restarted when idle", script: func(p *play) {
		p.server.kill()
		p.startServer(successor)
		p.note(atClient, p.client.ask(awaitClosed), closed)
		p.note(nextCall, p.client.call(), answeredBySuccessor)
	}},
	{name: "server restarted in mid-request", differences: []difference{deathIsReset}, script: func(p *play) {
		p.hold(beginCall)
		restartUnseen(p)
		p.note(theCall, p.client.ask(awaitCall), HungUp)
		p.note(atClient, p.client.ask(awaitClosed), closed)
		p.note(nextCall, p.client.call(), answeredBySuccessor)
	}},
	{name: "server restarted in a repeatable request", script: func(p *play) {
		p.hold(beginRepeatable)
		restartUnseen(p)
		p.note(theCall, p.client.ask(awaitCall), answeredBySuccessor)
	}},

	{name: "server stopped when idle", script: func(p *play) {
		p.server.stop()
		p.note(atClient, p.client.ask(awaitClosed), closed)
		p.note(nextCall, p.client.call(), Refused)
	}},
	{name: "server stopped in mid-request", script: func(p *play) {
		p.hold(beginCall)
		p.server.tell(stop)
		p.server.do(awaitUnlistened)
		p.note(anotherCall, p.startClient().call(), Refused)
		p.server.tell(release)
		p.server.awaitExit()
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},
	{name: "server replaced in mid-request", script: func(p *play) {
		p.hold(beginCall)
		p.server.tell(stop)
		p.server.do(awaitUnlistened)
		p.startServer(successor)
		p.note(anotherCall, p.startClient().call(), answeredBySuccessor)
		p.server.tell(release)
		p.server.awaitExit()
		p.note(theCall, p.client.ask(awaitCall), answered)
		p.note(atClient, p.client.ask(awaitClosed), closed)
		p.note(nextCall, p.client.call(), answeredBySuccessor)
	}},

	{name: "client killed when idle", server: shortWindow, differences: []difference{waitsForClient}, script: func(p *play) {
		p.client.kill()
		p.note(atServer, p.server.ask(awaitClosed), closed)
	}},
	{name: "client killed in mid-request", server: shortWindow, differences: []difference{waitsForClient}, script: func(p *play) {
		p.hold(beginCall)
		p.client.kill()
		p.note(theHandler, p.server.ask(awaitHandler), Cancelled)
		p.note(atServer, p.server.ask(awaitClosed), closed)
		p.server.stop()
	}},

	{name: "client paused when idle", server: shortTimeout, client: shortTimeout, script: func(p *play) {
		p.client.pause()
		p.outlastLink(p.server)
		p.client.resume()
		p.note(nextCall, p.client.call(), answered)
	}},
	{name: "client paused in mid-request", server: shortTimeout, client: shortTimeout, script: func(p *play) {
		p.hold(beginCall)
		p.client.pause()
		p.outlastLink(p.server)
		p.server.do(release)
		p.note(theHandler, p.server.ask(awaitHandler), finished)
		p.client.resume()
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},
	{name: "client paused past the window", server: shortWindow, differences: []difference{pauseExpires}, script: func(p *play) {
		p.hold(beginCall)
		p.client.pause()
		p.outlastWindow(p.server)
		p.client.resume()
		p.server.do(release)
		p.note(theCall, p.client.ask(awaitCall), answered)
	}},

	{name: "client restarted when idle", script: func(p *play) {
		p.client.kill()
		p.note(anotherCall, p.startClient().call(), answeredAfterDial)
	}},
	{name: "client restarted in mid-request", script: func(p *play) {
		p.hold(beginCall)
		p.client.kill()
		p.note(anotherCall, p.startClient().call(), answeredAfterDial)
	}},

	{name: "client stopped when idle", script: func(p *play) {
		p.client.stop()
		p.note(atServer, p.server.ask(awaitClosed), closed)
	}},
	{name: "client stopped in mid-request", script: func(p *play) {
		p.hold(beginCall)
		p.client.do(cancelCall)
		p.note(theCall, p.client.ask(awaitCall), Cancelled)
		p.client.stop()
		p.note(theHandler, p.server.ask(awaitHandler), Cancelled)
		p.note(atServer, p.server.ask(awaitClosed), closed)
	}},
	{name: "client stopped while its server is paused", script: func(p *play) {
		p.hold(beginCall)
		p.server.pause()
		p.client.do(cancelCall)
		p.note(theCall, p.client.ask(awaitCall), Cancelled)
		p.client.stop()
		p.server.resume()
		p.note(theHandler, p.server.ask(awaitHandler), Cancelled)
		p.note(atServer, p.server.ask(awaitClosed), closed)
	}},
}

// restartUnseen pauses the client meanwhile, so that it meets the successor and never a closed port.
func restartUnseen(p *play) {
	p.client.pause()
	p.server.kill()
	p.startServer(successor)
	p.client.resume()
}
