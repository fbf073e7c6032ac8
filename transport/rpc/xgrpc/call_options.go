package xgrpc

import (
	"cmp"
	"reflect"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/status"
)

// Idempotent says that a unary call may run more than once, as [rpc.Call].Idempotent does. A method with an
// idempotency_level in its .proto needs no such option. A stream is never sent again, and refuses it.
func Idempotent() grpc.CallOption { return idempotentOption{} }

type idempotentOption struct{ grpc.EmptyCallOption }

// A waitPolicy says how long a call waits for a server.
type waitPolicy uint8

const (
	resumeWindow waitPolicy = iota
	noWait
	untilReady
)

// callOptions are those that a call heeds before it is sent.
type callOptions struct {
	format     format
	subtype    string
	authority  string
	creds      credentials.PerRPCCredentials
	waitPolicy waitPolicy
	idempotent bool
	wantsPeer  bool
}

// apply sets o, whose format has the defaults.
func (o *callOptions) apply(opts []grpc.CallOption) error {
	var codec encoding.CodecV2
	var compression string
	for _, opt := range opts {
		switch opt := opt.(type) {
		case grpc.StaticMethodCallOption:
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.OnFinishCallOption: // for the call's end
		case grpc.MaxRetryRPCBufferSizeCallOption: // nothing is buffered for a retry
		case grpc.PeerCallOption:
			o.wantsPeer = true
		case idempotentOption:
			o.idempotent = true
		case grpc.FailFastCallOption:
			if o.waitPolicy = untilReady; opt.FailFast {
				o.waitPolicy = noWait
			}
		case grpc.MaxRecvMsgSizeCallOption:
			o.format.maxRecv = opt.MaxRecvMsgSize
		case grpc.MaxSendMsgSizeCallOption:
			o.format.maxSend = opt.MaxSendMsgSize
		case grpc.AuthorityOverrideCallOption:
			o.authority = opt.Authority
		case grpc.PerRPCCredsCallOption:
			o.creds = opt.Creds
		case grpc.CompressorCallOption:
			compression = opt.CompressorType
		case grpc.ContentSubtypeCallOption:
			o.subtype = opt.ContentSubtype
		case grpc.ForceCodecV2CallOption:
			codec = opt.CodecV2
		case grpc.ForceCodecCallOption:
			codec = sliceCodec{opt.Codec, opt.Codec.Name()}
		case grpc.CustomCodecCallOption:
			codec = sliceCodec{codec: opt.Codec}
		default:
			if !forInterceptors(opt) {
				return status.Errorf(codes.Internal, "xgrpc: the call option %T is not supported; leave it out", opt)
			}
		}
	}
	if codec == nil && o.subtype != "" {
		if codec = registeredCodec(o.subtype); codec == nil {
			return status.Errorf(codes.Internal, "xgrpc: no codec is registered for the content subtype %q; import its package", o.subtype)
		}
	}
	if codec != nil {
		o.format.setCodec(codec)
		o.subtype = cmp.Or(o.subtype, strings.ToLower(codec.Name()))
	}
	if !o.format.setCompressor(compression) {
		return status.Errorf(codes.Internal, "xgrpc: no compressor %q is registered; import its package", compression)
	}
	return nil
}

// forInterceptors reports whether opt embeds grpc.EmptyCallOption, and so asks nothing of a transport.
func forInterceptors(opt grpc.CallOption) bool {
	empty, t := reflect.TypeFor[grpc.EmptyCallOption](), reflect.TypeOf(opt)
	if t != nil && t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == nil || t.Kind() != reflect.Struct {
		return false
	}
	field, ok := t.FieldByName(empty.Name())
	return t == empty || ok && field.Anonymous
}
