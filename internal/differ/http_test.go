//go:build unix

package differ_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"syscall"
	"testing"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/differ"
)

var netHTTP = differ.Software{NewServer: newHTTPServer, NewClient: newHTTPClient, Describe: describeHTTP}

func TestMain(m *testing.M) {
	differ.Child(netHTTP)
	os.Exit(m.Run())
}

func TestHTTPFaresAsOnTCP(t *testing.T) { differ.Run(t, netHTTP) }

type httpServer struct{ server *http.Server }

func newHTTPServer(handle differ.Handler) differ.Server {
	mux := http.NewServeMux()
	mux.HandleFunc("/ping", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("/call", func(w http.ResponseWriter, r *http.Request) {
		request, err := io.ReadAll(r.Body)
		if err != nil {
			return
		}
		if reply, err := handle(r.Context(), request); err == nil {
			_, _ = w.Write(reply) // the client checks it
		}
	})
	return httpServer{&http.Server{Handler: mux}}
}

func (s httpServer) Serve(ln net.Listener) error {
	if err := s.server.Serve(ln); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func (s httpServer) Shutdown() error { return s.server.Shutdown(context.Background()) }

type httpClient struct {
	client *http.Client
	url    string
}

func newHTTPClient(addr string, dial differ.Dial) (differ.Client, error) {
	return httpClient{&http.Client{Transport: &http.Transport{DialContext: dial}}, "http://" + addr}, nil
}

// Connect may need several requests: on a busy machine net/http drops a connection whose writing
// goroutine is 50 ms late.
func (c httpClient) Connect(ctx context.Context) error {
	var kept atomic.Bool
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{PutIdleConn: func(err error) { kept.Store(err == nil) }})
	for !kept.Load() {
		if _, err := c.post(ctx, "/ping", nil, http.Header{}); err != nil {
			return err
		}
	}
	return nil
}

func (c httpClient) Call(ctx context.Context, request []byte) ([]byte, error) {
	return c.post(ctx, "/call", request, http.Header{})
}

func (c httpClient) CallRepeatable(ctx context.Context, request []byte) ([]byte, error) {
	return c.post(ctx, "/call", request, http.Header{"Idempotency-Key": {string(request)}})
}

func (c httpClient) post(ctx context.Context, path string, body []byte, header http.Header) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header = header
	response, err := c.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(response.Body)
}

func (c httpClient) Close() error {
	c.client.CloseIdleConnections()
	return nil
}

func describeHTTP(err error) differ.Outcome {
	switch {
	case errors.Is(err, context.Canceled):
		return differ.Cancelled
	case errors.Is(err, syscall.ETIMEDOUT):
		return differ.TimedOut
	case errors.Is(err, syscall.ECONNRESET):
		return differ.Reset
	case errors.Is(err, syscall.ECONNREFUSED):
		return differ.Refused
	case errors.Is(err, io.EOF):
		return differ.HungUp
	}
	return differ.Outcome(err.Error())
}
