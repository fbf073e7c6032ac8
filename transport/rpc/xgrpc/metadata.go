package xgrpc

import (
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	authorityKey   = ":authority"
	contentTypeKey = "content-type"
	userAgentKey   = "user-agent"

	defaultAuthority = "xprt"
)

// usualMetadata is what every handler finds, as it does with grpc-go. Nothing changes it.
var usualMetadata = metadata.MD{
	authorityKey:   {defaultAuthority},
	contentTypeKey: {contentType("")},
	userAgentKey:   {"xgrpc grpc-go/" + grpc.Version},
}

func contentType(subtype string) string {
	if subtype == "" {
		return "application/grpc"
	}
	return "application/grpc+" + subtype
}

// incomingMetadata completes what a caller has sent.
func incomingMetadata(md metadata.MD, subtype string) metadata.MD {
	if md == nil && subtype == "" {
		return usualMetadata
	}
	if md == nil {
		md = make(metadata.MD)
	}
	for key, values := range usualMetadata {
		if md[key] == nil {
			md[key] = values
		}
	}
	if subtype != "" {
		md[contentTypeKey] = []string{contentType(subtype)}
	}
	return md
}

// dropReserved removes the keys that gRPC keeps for itself. A service that passes its incoming metadata on has some.
func dropReserved(md metadata.MD) metadata.MD {
	for key := range md {
		switch key {
		case contentTypeKey, userAgentKey, "te", "grpc-message-type", "grpc-encoding", "grpc-message", "grpc-status", "grpc-timeout":
			delete(md, key)
		default:
			if strings.HasPrefix(key, ":") {
				delete(md, key)
			}
		}
	}
	return md
}

// checkMetadata refuses what grpc-go does, so that a service can go on running on both.
func checkMetadata(md metadata.MD) error {
	badInKey := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < '0' || r > '9') && !strings.ContainsRune("-_.", r)
	}
	badInValue := func(r rune) bool { return r < ' ' || r > '~' }
	for key, values := range md {
		if key == "" || key[0] != ':' && strings.ContainsFunc(key, badInKey) {
			return status.Errorf(codes.Internal, "xgrpc: invalid metadata key %q: use 0-9, a-z, and any of -_.", key)
		}
		if strings.HasSuffix(key, "-bin") {
			continue
		}
		for _, value := range values {
			if strings.ContainsFunc(value, badInValue) {
				return status.Errorf(codes.Internal, "xgrpc: a value of the metadata key %q is not printable ASCII; end the key in -bin", key)
			}
		}
	}
	return nil
}
