//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"syscall"
)

// Enhanced connection establishment lets two adapters of one vendor agree on options, such as
// mlx5's adaptive routing and selective repeat. librdmacm negotiates only for a queue pair that is
// attached to the id, so an endpoint takes the same steps itself. A connection works without the
// options, and most drivers have none.

// eceOptions returns q's options, if the libraries and the driver have such a thing.
func (q *qp) eceOptions() (C.struct_ibv_ece, bool) {
	var own C.struct_ibv_ece
	if q.dev.iwarp || C.xprt_has_ece() == 0 || C.x_ibv_query_ece(q.c, &own) != 0 {
		return own, false
	}
	return own, own.vendor_id != 0
}

// stateECE puts q's options into the handshake that is about to be sent.
func (e *endpoint) stateECE(q *qp) {
	if own, ok := q.eceOptions(); ok {
		C.x_rdma_set_local_ece(e.id.c, &own)
	}
}

// adoptECE gives q the peer's options, which the driver cuts to its own at q's next change of state.
func (e *endpoint) adoptECE(q *qp) error {
	own, ok := q.eceOptions()
	var peer C.struct_ibv_ece
	if !ok || C.x_rdma_get_remote_ece(e.id.c, &peer) != 0 {
		return nil
	}
	agreed := C.struct_ibv_ece{vendor_id: own.vendor_id}
	if peer.vendor_id == own.vendor_id {
		agreed.options = peer.options
	}
	// mlx5 answers the query even where the firmware lacks the feature, and refuses only here.
	err := verbsErr(C.x_ibv_set_ece(q.c, &agreed))
	if err != nil && !errors.Is(err, syscall.EOPNOTSUPP) {
		return e.dev.failure("set the connection's vendor options", err)
	}
	return nil
}
