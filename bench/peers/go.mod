module github.com/goxprt/xprt/bench/peers

go 1.26.0

require (
	github.com/goxprt/xprt v0.0.0
	github.com/stretchr/testify v1.12.1
	go.uber.org/atomic v1.12.0
	google.golang.org/grpc v1.86.0
	storj.io/drpc v1.1.0
)

require (
	github.com/valyala/bytebufferpool v1.0.0 // indirect
	github.com/zeebo/errs v1.2.2 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/net v0.64.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
	golang.org/x/text v0.44.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260921155816-b14227669459 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

replace github.com/goxprt/xprt => ../..
