// Run runs a command on the stand-in for the RDMA libraries.
//
//	go run ./internal/standin/run [-profile NAME] [-dma copy|free|cold] COMMAND [ARGUMENT...]
package main

import (
	"flag"
	"log"
	"os"
	"os/exec"

	"github.com/goxprt/xprt/internal/standin"
)

func main() {
	log.SetFlags(0)
	profile := flag.String("profile", string(standin.Ideal), "ideal, mlx5, mlx5-no-ece, bnxt_re, irdma-roce, irdma-iwarp, rxe or rdma-core-28")
	dma := flag.String("dma", string(standin.Copy), "copy; free, to move only 256 bytes of each transfer; or cold, to also evict the rest")
	flag.Parse()
	if flag.NArg() == 0 {
		log.Fatal("usage: go run ./internal/standin/run [-profile NAME] [-dma MODE] COMMAND [ARGUMENT...]")
	}
	if err := run(standin.Profile(*profile), standin.DMA(*dma), flag.Args()); err != nil {
		log.Fatal(err)
	}
}

func run(profile standin.Profile, dma standin.DMA, command []string) error {
	dir, err := os.MkdirTemp("", "standin")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	library, err := standin.Build(dir)
	if err != nil {
		return err
	}
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env = append(os.Environ(), library.Env(profile, dma)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd.Run()
}
