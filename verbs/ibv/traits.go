//go:build linux && cgo

package ibv

import "github.com/goxprt/xprt/verbs"

// Vendor ids as ibv_query_device reports them: an IEEE OUI from some drivers, a PCI id from others.
const (
	vendorSoftRoCE    = 0xffffff
	vendorOldSoftRoCE = 0
	vendorSoftIWARP   = 0x626d74
	vendorMellanox    = 0x0002c9 // mthca, mlx4, mlx5
	vendorMellanoxPCI = 0x15b3
	vendorOmniPath    = 0x001175 // qib, hfi1
	vendorHiSilicon   = 0x19e5   // hns
	vendorBroadcom    = 0x14e4   // bnxt_re
	vendorIntel       = 0x8086   // irdma
	vendorAlibaba     = 0x1ded   // erdma
)

// traits are the behaviours of a driver that cannot be queried. The zero value suits unknown hardware.
// The comments name the functions in Linux's drivers/infiniband, or in rdma-core's providers, that
// show each trait.
type traits struct {
	softRoCE bool
	// inKernel means that there is no hardware, and that a post is a write to the device's file
	// (post_send_db of rxe, siw_db).
	inKernel bool
	// pagedQueues means that the rings are the kernel's own memory, not pinned pages of the process.
	pagedQueues bool
	// lastWQE means that the driver raises Last WQE Reached for every QP on an SRQ. qedr never does,
	// and bnxt_re_handle_qp_async_event only for some firmware notifications.
	lastWQE bool
	// strandsLatePosts means that, on RoCE too, work is not flushed if it is posted after the QP has
	// failed by itself (irdma_upost_send, irdma_upost_recv).
	strandsLatePosts bool
	// srqBelowLimit means that a depth of exactly max_srq_wr is refused (bnxt_re_create_srq).
	srqBelowLimit bool
	// ambiguousEIO means that EIO need not be a removal. erdma_create_cq returns it for any failure,
	// and erdma_post_send for a QP in the error state.
	ambiguousEIO bool
	// badOffset means that the library mistakes one valid offset for mapping a ring,
	// SIW_INVAL_UOBJ_KEY, for a failure. The kernel hands out the lowest free offset, so a context
	// whose rings end just there can create no more queues.
	badOffset bool
	// overtakesReads means that a Send or a Write completes as soon as it has left, ahead of earlier
	// Reads, as on siw.
	overtakesReads bool
	depths         depthReport
}

// A depthReport is how a driver fills in the Read depths of the connection manager's events.
type depthReport uint8

const (
	depthsRight depthReport = iota
	// depthsCrossed exchanges the two in an answer (siw_cm_upcall).
	depthsCrossed
	// depthsOwn exchanges them too. In a request it states only how many Reads this side could serve,
	// and puts that in the initiator depth (irdma_send_cm_event).
	depthsOwn
	// depthsAbsent leaves them out of an answer, and gives its own limits in a request (erdma_cm_upcall).
	depthsAbsent
)

func traitsOf(vendor uint32, iwarp bool) traits {
	var t traits
	switch vendor {
	case vendorSoftRoCE, vendorOldSoftRoCE:
		t = traits{softRoCE: !iwarp, inKernel: true, pagedQueues: true}
	case vendorSoftIWARP:
		t = traits{inKernel: true, pagedQueues: true, badOffset: true, overtakesReads: true, depths: depthsCrossed}
	case vendorMellanox, vendorMellanoxPCI, vendorHiSilicon:
		t = traits{lastWQE: true}
	case vendorOmniPath:
		t = traits{lastWQE: true, pagedQueues: true}
	case vendorBroadcom:
		t = traits{srqBelowLimit: true}
	case vendorIntel:
		t = traits{strandsLatePosts: true, depths: depthsOwn}
	case vendorAlibaba:
		t = traits{ambiguousEIO: true, depths: depthsAbsent}
	}
	if !iwarp {
		t.depths = depthsRight // on InfiniBand and RoCE the kernel's core reports them, not the driver
	}
	return t
}

// presumedDepth is how many Reads a dialer is taken to serve where the driver does not tell. Every release of xprt
// serves that many, and so does Linux's NFS client.
const presumedDepth = 16

// request corrects the depths of a connection request.
func (r depthReport) request(p verbs.ConnParams) verbs.ConnParams {
	if r == depthsOwn {
		p.ResponderDepth = p.InitiatorDepth
	}
	if r == depthsOwn || r == depthsAbsent {
		p.InitiatorDepth = min(p.InitiatorDepth, presumedDepth)
	}
	return p
}

// answer corrects the depths of the answer to a request that asked for the given ones.
func (r depthReport) answer(p, asked verbs.ConnParams) verbs.ConnParams {
	switch r {
	case depthsCrossed, depthsOwn:
		p.InitiatorDepth, p.ResponderDepth = p.ResponderDepth, p.InitiatorDepth
	case depthsAbsent:
		p.InitiatorDepth, p.ResponderDepth = asked.InitiatorDepth, asked.ResponderDepth
	case depthsRight:
	}
	return limitDepths(p, asked.InitiatorDepth, asked.ResponderDepth)
}
