//go:build unix

package differ

import (
	"fmt"
	"time"
)

const (
	theStream = "the stream"

	// faultTime is how long a pause or an outage lasts, and about how long a slow path takes. A writer
	// that does not wait for its bytes is gone by then.
	faultTime = 1500 * time.Millisecond
	// slowestRate, in bytes a second, still lets a handshake through promptly.
	slowestRate = 50_000
)

// The sizes lie on both sides of what xprt leaves to a paused peer, and of its window.
var streamSizes = []int{100, 60_000, 200_000, 1_000_000, 8_000_000}

// A streamFault befalls a stream whose writer writes, closes and exits.
type streamFault struct {
	name       string
	route      func(size int) route
	begin, end func(p *play, writer, reader *process)
}

var streamFaults = []streamFault{
	{
		name: "on a slow path",
		route: func(size int) route {
			return route{relayed: true, rate: max(int(float64(size)/faultTime.Seconds()), slowestRate)}
		},
		begin: func(*play, *process, *process) {},
		end:   func(*play, *process, *process) {},
	},
	{
		name:  "to a paused reader",
		route: func(int) route { return route{} },
		begin: func(_ *play, _, reader *process) { reader.pause() },
		end:   func(_ *play, _, reader *process) { reader.resume() },
	},
	{
		name:  "on a silent path",
		route: func(int) route { return route{relayed: true} },
		begin: func(p *play, _, _ *process) { p.relay.Silence() },
		end:   func(p *play, _, _ *process) { p.relay.Mend() },
	},
	{
		name:  "in an outage",
		route: func(int) route { return route{relayed: true} },
		begin: func(p *play, writer, _ *process) { p.beginOutage(writer) },
		end:   func(p *play, _, _ *process) { p.relay.Mend() },
	},
}

func streamScenarios() (all []scenario) {
	// A reader whose writer has gone too soon says so well before it would count as hanging.
	window := limits{ResumeWindow: hangTimeout / 3}
	for _, f := range streamFaults {
		for _, size := range streamSizes {
			for _, writer := range []role{caller, firstServer} {
				all = append(all, scenario{
					name:   fmt.Sprintf("%s writes %d bytes %s", writer, size, f.name),
					server: window, client: window, route: f.route(size), stream: &stream{writer, size}, script: f.script,
				})
			}
		}
	}
	return all
}

func (f streamFault) script(p *play) {
	p.server.do(accept)
	writer, reader := p.client, p.server
	if p.scenario.stream.Writer == firstServer {
		writer, reader = reader, writer
	}
	reader.do(beginRead)
	f.begin(p, writer, reader)
	writer.tell(stop)
	time.Sleep(faultTime)
	f.end(p, writer, reader)
	writer.awaitExit()
	p.note(theStream, reader.ask(awaitRead), whole)
}
