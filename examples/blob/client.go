package main

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/goxprt/xprt/transport/rpc"
)

// A client puts and gets one file at a time.
type client struct {
	rpc        *rpc.Client
	buffer     *rpc.Buffer // registered memory for one block
	breakEvery uint
	breaking   sync.WaitGroup

	files, blocks uint // how many it has moved

	mu        sync.Mutex
	exported  map[sum]exportedBlock // the blocks that the server has exported to this client
	evictions uint
}

type exportedBlock struct {
	handle []byte
	size   int
}

func dial(ctx context.Context, addr string, breakEvery uint) (_ *client, err error) {
	c := &client{breakEvery: breakEvery, exported: make(map[sum]exportedBlock)}
	var callbacks rpc.Mux
	callbacks.Handle(procEvicted, c.evicted)
	if c.buffer, err = rpc.NewBuffer(blockSize); err != nil {
		return nil, err
	}
	if c.rpc, err = rpc.Dial(ctx, addr, &rpc.Config{Callbacks: &callbacks}); err != nil {
		return nil, errors.Join(err, c.buffer.Close())
	}
	return c, nil
}

func (c *client) close() {
	c.breaking.Wait()
	_ = c.rpc.Close()
	_ = c.buffer.Close()
}

// evicted handles the server's callback, by forgetting the block's handle.
func (c *client) evicted(_ context.Context, req *rpc.Request, _ *rpc.Reply) error {
	req.Release()
	if len(req.Args) != sha256.Size {
		return rpc.ErrGarbageArgs
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.exported, sum(req.Args))
	c.evictions++
	return nil
}

// countBlock counts a block that is about to move. For every breakEvery-th it drops the link, in the
// background so that the failure hits the transfer.
func (c *client) countBlock() {
	c.blocks++
	if c.breakEvery > 0 && c.blocks%c.breakEvery == 0 {
		c.breaking.Go(c.rpc.Reconnect)
	}
}

// put stores the regular files at or below local.
func (c *client) put(ctx context.Context, local, name string) error {
	local, err := filepath.EvalSymlinks(local)
	if err != nil {
		return err
	}
	return filepath.WalkDir(local, func(file string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		rel, err := filepath.Rel(local, file)
		if err != nil {
			return err
		}
		return c.putFile(ctx, file, path.Join(name, filepath.ToSlash(rel)))
	})
}

func (c *client) putFile(ctx context.Context, local, name string) error {
	file, err := os.Open(local)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := c.rpc.Do(ctx, &rpc.Call{Proc: procBegin, Name: "begin"}); err != nil {
		return err
	}
	whole := sha256.New()
	err = eachBlock(io.TeeReader(file, whole), c.buffer.Bytes(), func(data []byte) error {
		c.countBlock()
		return c.rpc.Do(ctx, &rpc.Call{Proc: procAppend, Name: "append", Data: data})
	})
	if err != nil {
		return err
	}
	c.files++
	return c.rpc.Do(ctx, &rpc.Call{Proc: procCommit, Name: "commit", Args: append(whole.Sum(nil), name...)})
}

// get copies the files at or below name.
func (c *client) get(ctx context.Context, name, local string) error {
	name = path.Clean(name)
	list := rpc.Call{Proc: procList, Name: "list", Args: []byte(name), Idempotent: true}
	if err := c.rpc.Do(ctx, &list); err != nil {
		return err
	}
	for file := range strings.FieldsFuncSeq(string(list.Results), func(r rune) bool { return r == 0 }) {
		rel, err := filepath.Rel(name, file)
		if err != nil || !filepath.IsLocal(rel) {
			return fmt.Errorf("the server lists %q, which is not below %q", file, name)
		}
		if err := c.getFile(ctx, file, filepath.Join(local, rel)); err != nil {
			return err
		}
	}
	return nil
}

// getFile replaces local only with a whole, verified file.
func (c *client) getFile(ctx context.Context, name, local string) error {
	sums := rpc.Call{Proc: procSums, Name: "sums", Args: []byte(name), Idempotent: true}
	if err := c.rpc.Do(ctx, &sums); err != nil {
		return err
	}
	if len(sums.Results)%sha256.Size != 0 {
		return fmt.Errorf("the sums of %q are cut short", name)
	}
	if err := os.MkdirAll(filepath.Dir(local), 0o777); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(filepath.Dir(local), ".download-"+rand.Text()))
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(c.copyBlocks(ctx, file, name, sums.Results), file.Close()); err != nil {
		return err
	}
	c.files++
	return os.Rename(file.Name(), local)
}

func (c *client) copyBlocks(ctx context.Context, w io.Writer, name string, sums []byte) error {
	want := blockRef{name: name}
	for blockSum := range slices.Chunk(sums, sha256.Size) {
		want.sum = sum(blockSum)
		c.countBlock()
		data, err := c.readBlock(ctx, want)
		if err != nil {
			return err
		}
		if sha256.Sum256(data) != want.sum {
			return fmt.Errorf("block %d of %q does not have its sum", want.index, name)
		}
		if _, err := w.Write(data); err != nil {
			return err
		}
		want.index++
	}
	return nil
}

// readBlock reads a block straight from the server's memory, without running a handler there. If the
// block has been evicted meanwhile, it falls back to a call, during which the server cannot evict it.
func (c *client) readBlock(ctx context.Context, want blockRef) ([]byte, error) {
	b, err := c.openBlock(ctx, want)
	if err != nil {
		return nil, err
	}
	data := c.buffer.Bytes()[:b.size]
	err = c.rpc.ReadAt(ctx, b.handle, data, 0)
	if !errors.Is(err, rpc.ErrExportClosed) && !errors.Is(err, rpc.ErrBadHandle) {
		return data, err
	}
	c.mu.Lock()
	delete(c.exported, want.sum)
	c.mu.Unlock()
	fetch := rpc.Call{Proc: procFetch, Name: "fetch", Args: want.encode(), Into: c.buffer.Bytes(), Idempotent: true}
	err = c.rpc.Do(ctx, &fetch)
	return fetch.ResultData, err
}

// openBlock returns the handle of a block, and asks the server to export it if need be.
func (c *client) openBlock(ctx context.Context, want blockRef) (exportedBlock, error) {
	c.mu.Lock()
	b, known := c.exported[want.sum]
	c.mu.Unlock()
	if known {
		return b, nil
	}
	open := rpc.Call{Proc: procOpen, Name: "open", Args: want.encode(), Idempotent: true}
	if err := c.rpc.Do(ctx, &open); err != nil {
		return b, err
	}
	if len(open.Results) < 4 || binary.BigEndian.Uint32(open.Results) > blockSize {
		return b, fmt.Errorf("the server's answer for block %d of %q is malformed", want.index, want.name)
	}
	b = exportedBlock{handle: open.Results[4:], size: int(binary.BigEndian.Uint32(open.Results))}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.exported[want.sum] = b
	return b, nil
}

func (c *client) report(out io.Writer) {
	stats := c.rpc.Stats()
	if stats.Fallback != "" {
		stats.Provider += " (" + stats.Fallback + ")"
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	fmt.Fprintf(out, "provider    %s\n", stats.Provider)
	fmt.Fprintf(out, "moved       %d files in %d blocks, verified\n", c.files, c.blocks)
	fmt.Fprintf(out, "exports     %d reads, %d evictions\n", stats.Accesses, c.evictions)
	fmt.Fprintf(out, "reconnects  %d\n", stats.Reconnects)
}
