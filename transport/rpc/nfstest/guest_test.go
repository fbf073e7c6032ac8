//go:build linux

package nfstest

import (
	"flag"
	"math/rand/v2"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	guestIP   = flag.String("ip", "", "the address of the guest's RDMA device")
	libraries = flag.String("libraries", "", "LD_LIBRARY_PATH for the NFS server's programs")
)

// requireGuest keeps the tests, which mount and write to /etc, off any machine that matters.
func requireGuest(t *testing.T) {
	if *guestIP == "" || os.Getenv("XPRT_TEST_GUEST") != "1" {
		t.Skip("needs the kernel's NFS in a throwaway guest; run scripts/nfs-interop")
	}
}

func shell(t *testing.T, script string) {
	t.Helper()
	// A file, since the daemons that a script starts would hold a pipe open.
	log, err := os.CreateTemp(t.TempDir(), "log")
	require.NoError(t, err)
	defer log.Close()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Env = append(os.Environ(), "LD_LIBRARY_PATH="+*libraries, "IP="+*guestIP)
	cmd.Stdout, cmd.Stderr = log, log
	err = cmd.Run()
	out, _ := os.ReadFile(log.Name())
	require.NoError(t, err, "%s\n%s", script, out)
}

func random(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}
