package verbstest_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"time"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// echo stands for the code under test. It sends each word to a server that it starts, calls between
// after each answer, and returns the answers.
func echo(cfg *transport.Config, between func(), words ...string) (answers string, err error) {
	ln, err := transport.Listen("mem://echo", cfg)
	if err != nil {
		return "", err
	}
	defer ln.Close()
	go func() {
		if c, err := ln.Accept(); err == nil {
			defer c.Close()
			_, _ = io.Copy(c, c)
		}
	}()
	c, err := transport.Dial(context.Background(), ln.URL(), cfg)
	if err != nil {
		return "", err
	}
	defer c.Close()
	for _, word := range words {
		buf := []byte(word)
		if _, err = c.Write(buf); err == nil {
			clear(buf)
			_, err = io.ReadFull(c, buf)
		}
		if err != nil {
			return answers, err
		}
		answers += string(buf)
		between()
	}
	return answers, nil
}

// Kill the link after every exchange, with an auditor watching. In a test, Audited does the last
// check, and looks for leaks too.
func Example() {
	faults := verbstest.Inject(soft.NewMem(soft.Personality{}))
	audit := verbstest.Audit(faults)

	answers, err := echo(&transport.Config{Provider: audit}, func() { faults.KillLinks() }, "nothing ", "is ", "lost")
	fmt.Println(answers, err)
	fmt.Println("violations:", audit.Err())
	// Output:
	// nothing is lost <nil>
	// violations: <nil>
}

// Fail the first call, then the second, until a run makes too few calls to be hit.
func ExampleFaults_FailCall() {
	for n := 1; ; n++ {
		faults := verbstest.Inject(soft.NewMem(soft.Personality{}))
		faults.FailCall(n)
		cfg := &transport.Config{Provider: faults, ResumeWindow: 2 * time.Second} // so that a hopeless run ends soon
		if answer, err := echo(cfg, func() {}, "ping"); err == nil && answer != "ping" {
			log.Fatalf("after a failed %s the answer is %q", faults.Failed(), answer)
		}
		if faults.Failed() == "" {
			break
		}
	}
	fmt.Println("every run ended with the answer or an error")
	// Output: every run ended with the answer or an error
}

// Start random faults once connected. In a test, take the seed from Seed.
func ExampleFaults_Chaos() {
	faults := verbstest.Inject(soft.NewMem(soft.Personality{}))
	stop := func() {}
	answers, err := echo(&transport.Config{Provider: faults}, func() {
		stop()
		stop = faults.Chaos(verbstest.ChaosConfig{Seed: 1, Every: 5, Faults: verbstest.FaultDelay})
	}, "slow ", "but ", "sure")
	stop()
	fmt.Println(answers, err)
	// Output: slow but sure <nil>
}
