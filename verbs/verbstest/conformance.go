package verbstest

import (
	"testing"

	"github.com/goxprt/xprt/verbs"
)

// Conformance checks, in subtests of t, that p keeps the promises of package verbs. It listens on
// listenAddr, such as "192.0.2.1:0" or a name for the provider "mem", and connects only to itself.
//
// A check is skipped only if it needs a feature that the device does not have, with a message that
// starts "the device lacks". The suite counts the process's goroutines, descriptors and
// allocations, so it must not run in parallel with other tests.
func Conformance(t *testing.T, p verbs.Provider, listenAddr string) {
	var attr verbs.DeviceAttr
	run := func(name string, check func(*rig)) {
		t.Run(name, func(t *testing.T) { check(newRig(t, p, listenAddr, attr)) })
	}
	runIf := func(has bool, feature, name string, check func(*rig)) {
		run(name, func(r *rig) {
			if !has {
				r.lacks(feature)
			}
			check(r)
		})
	}
	// Outside a subtest, so that a -run pattern cannot leave it out.
	probe := newRig(t, p, listenAddr, attr)
	attr = probe.resolve().Device().Attr()
	probe.close()

	run("Device", checkDevice)
	run("PrivateData", checkPrivateData)
	run("PrivateDataTooLong", checkPrivateDataTooLong)
	run("ReadDepths", checkReadDepths)
	run("Addresses", checkAddresses)
	run("Reject", checkReject)
	run("RejectWithReceives", checkRejectWithReceives)
	run("CloseRejects", checkCloseRejects)
	run("Refused", checkRefused)
	run("AddressInUse", checkAddressInUse)
	runIf(p.Name() != "mem", "IP addresses", "Wildcard", checkWildcard)
	runIf(p.Name() != "mem", "IP addresses", "BesideTCP", checkBesideTCP)
	run("CancelConnect", checkCancelConnect)
	run("ListenerClose", checkListenerClose)
	run("Disconnect", checkDisconnect)

	run("SendRecv", checkSendRecv)
	run("Order", checkOrder)
	run("Inline", checkInline)
	run("Unsignalled", checkUnsignalled)
	run("ReadWrite", checkReadWrite)
	run("WriteThenSend", checkWriteThenSend)
	run("ReadThenSend", checkReadThenSend)
	run("NoAllocation", checkNoAllocation)
	run("PartialRecvPost", checkPartialRecvPost)
	run("PartialSendPost", checkPartialSendPost)
	run("RNRWaits", checkRNRWaits)
	run("RNRFails", checkRNRFails)
	run("MessageTooLong", checkMessageTooLong)
	run("LocalProtection", checkLocalProtection)
	run("RemoteProtection", checkRemoteProtection)

	run("PollBatches", checkPollBatches)
	run("Notification", checkNotification)
	run("ArmWaitRace", checkArmWaitRace)
	run("CloseEndsWait", checkCloseEndsWait)
	run("Overrun", checkOverrun)

	run("Flush", checkFlush)
	run("FlushUnconnected", checkFlushUnconnected)
	run("PostAfterError", checkPostAfterError)
	run("ClosedQP", checkClosedQP)
	run("CloseOrder", checkCloseOrder)
	run("Leaks", checkLeaks)

	runIf(attr.MaxSRQWR > 0, "shared receive queues", "SRQ", checkSRQ)
	runIf(attr.MaxSRQWR > 0, "shared receive queues", "SRQFull", checkSRQFull)
	runIf(attr.MaxSRQWR > 0, "shared receive queues", "SRQOutlivesQP", checkSRQOutlivesQP)
	runIf(attr.Windows, "memory windows", "Window", checkWindow)
	runIf(attr.Windows, "memory windows", "WindowLimits", checkWindowLimits)
}
