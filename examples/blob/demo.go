package main

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
)

const (
	demoFailures = 100
	demoBlocks   = 4 // few, so that blocks are evicted
)

// demo puts a tree into a new server and gets it back, again and again until the link has failed
// demoFailures times. If tree is empty it makes one of random files.
func demo(ctx context.Context, addr, tree string, out io.Writer) (err error) {
	served, err := os.MkdirTemp("", "blob")
	if err != nil {
		return err
	}
	defer os.RemoveAll(served)
	if tree == "" {
		if tree, err = makeTree(filepath.Join(served, "made")); err != nil {
			return err
		}
	}
	want, err := sumTree(tree)
	if err != nil {
		return err
	}
	s, err := listen(addr, served, demoBlocks)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	fmt.Fprintln(out, "listening on", s.URL())
	c, err := dial(ctx, s.URL(), 2)
	if err != nil {
		return err
	}
	defer c.close()

	back := filepath.Join(served, "back")
	for c.rpc.Stats().Reconnects < demoFailures {
		if err := errors.Join(os.RemoveAll(back), c.put(ctx, tree, "tree")); err != nil {
			return err
		}
		if c.blocks == 0 {
			return fmt.Errorf("%q has no file with any bytes in it", tree)
		}
		if err := c.get(ctx, "tree", back); err != nil {
			return err
		}
		if got, err := sumTree(back); err != nil || !maps.Equal(want, got) {
			return errors.Join(errors.New("the tree came back changed"), err)
		}
	}
	c.report(out)
	return nil
}

func makeTree(dir string) (string, error) {
	err := os.Mkdir(dir, 0o777)
	for _, size := range []int{0, 1, 5000, blockSize, 10*blockSize + 1} {
		data := make([]byte, size)
		_, _ = rand.Read(data) // never fails
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, fmt.Sprint(size)), data, 0o666))
	}
	return dir, err
}

// sumTree returns the sum of each regular file below dir.
func sumTree(dir string) (map[string]sum, error) {
	sums := make(map[string]sum)
	return sums, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return fmt.Errorf("read the tree %q: %w", dir, err)
		}
		if !entry.Type().IsRegular() {
			return nil
		}
		file, err := os.Open(filepath.Join(dir, name))
		if err != nil {
			return err
		}
		defer file.Close()
		hash := sha256.New()
		_, err = io.Copy(hash, file)
		sums[name] = sum(hash.Sum(nil))
		return err
	})
}
