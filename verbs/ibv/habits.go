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

// habits are what a driver does and cannot be asked about. The zero value suits unknown hardware.
// Each comment names where Linux's drivers/infiniband or rdma-core's providers show the habit.
type habits struct {
	softRoCE bool
	// inKernel: there is no adapter, and a post is a write to the device's file (post_send_db of rxe, siw_db).
	inKernel bool
	// pagedQueues: the rings are the kernel's own memory, not the process's pinned pages.
	pagedQueues bool
	// lastWQE: the driver passes on Last WQE Reached for every QP on an SRQ. qedr never does, and
	// bnxt_re_handle_qp_async_event only for some firmware notifications.
	lastWQE bool
	// strandsLatePosts: on RoCE too, irdma_upost_send and irdma_upost_recv leave work unflushed
	// that is posted after a QP has failed by itself.
	strandsLatePosts bool
	// srqBelowLimit: bnxt_re_create_srq refuses a depth of exactly max_srq_wr.
	srqBelowLimit bool
	// looseEIO: EIO does not mean removal. erdma_create_cq gives it for any failure, and
	// erdma_post_send for a QP in the error state.
	looseEIO bool
	// badOffset: the kernel hands out the lowest free offset for mapping a ring, and the library takes
	// one valid offset, SIW_INVAL_UOBJ_KEY, for a failure. A context whose rings end just there can
	// create no more queues.
	badOffset bool
	// overtakesReads: siw completes a Send or a Write as soon as it has left, ahead of earlier Reads.
	overtakesReads bool
	depths         depthReport
}

// A depthReport is how a driver fills in the Read depths of the connection manager's events.
type depthReport uint8

const (
	depthsRight depthReport = iota
	// depthsCrossed exchanges the two in an answer (siw_cm_upcall).
	depthsCrossed
	// depthsOwn does too, and in a request states only how many Reads this side could serve, in the
	// other depth's place (irdma_send_cm_event).
	depthsOwn
	// depthsAbsent leaves them out of an answer, and gives its own limits in a request (erdma_cm_upcall).
	depthsAbsent
)

func habitsOf(vendor uint32, iwarp bool) habits {
	var h habits
	switch vendor {
	case vendorSoftRoCE, vendorOldSoftRoCE:
		h = habits{softRoCE: !iwarp, inKernel: true, pagedQueues: true}
	case vendorSoftIWARP:
		h = habits{inKernel: true, pagedQueues: true, badOffset: true, overtakesReads: true, depths: depthsCrossed}
	case vendorMellanox, vendorMellanoxPCI, vendorHiSilicon:
		h = habits{lastWQE: true}
	case vendorOmniPath:
		h = habits{lastWQE: true, pagedQueues: true}
	case vendorBroadcom:
		h = habits{srqBelowLimit: true}
	case vendorIntel:
		h = habits{strandsLatePosts: true, depths: depthsOwn}
	case vendorAlibaba:
		h = habits{looseEIO: true, depths: depthsAbsent}
	}
	if !iwarp {
		h.depths = depthsRight // on InfiniBand and RoCE the kernel's core reports them, not the driver
	}
	return h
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
