package main

// A report is all that the doctor found. Its JSON form is for programs: fields may be added, but
// are not renamed.
type report struct {
	Status    int          `json:"status"` // the exit status
	System    system       `json:"system"`
	Libraries libraries    `json:"libraries"`
	Files     []deviceFile `json:"device_files"`
	Memlock   memlock      `json:"memlock"`
	Devices   []device     `json:"devices"`
	Dial      *dialResult  `json:"dial,omitempty"`
	Paths     []pathResult `json:"paths,omitempty"`
	Problems  []problem    `json:"problems"`
	BugReport string       `json:"bug_report,omitempty"` // absent if there is no device
}

type system struct {
	Xprt   string `json:"xprt"`
	Go     string `json:"go"`
	Arch   string `json:"arch"`
	Kernel string `json:"kernel,omitempty"`
}

type libraries struct {
	Loaded bool     `json:"loaded"`
	Paths  []string `json:"paths,omitempty"`
	// Version is the release of rdma-core.
	Version string `json:"version,omitempty"`
}

type deviceFile struct {
	Path  string `json:"path"`
	Error string `json:"error,omitempty"` // why it cannot be opened
}

type memlock struct {
	Limit   int64 `json:"limit_bytes"` // -1 if there is none
	Conns   int   `json:"conns"`       // how many Conns fit; -1 if the limit does not apply
	PerConn int64 `json:"bytes_per_conn"`
}

const softRoCE = "Soft-RoCE"

type device struct {
	Name     string   `json:"name"`
	Type     string   `json:"type"`
	Driver   string   `json:"driver,omitempty"`
	IDs      string   `json:"ids,omitempty"` // vendor and model
	Firmware string   `json:"firmware,omitempty"`
	File     string   `json:"file,omitempty"`
	Ports    []port   `json:"ports"`
	SelfTest *testRun `json:"self_test,omitempty"` // absent unless the device is usable

	parent string // the interface of a Soft-RoCE device
	guid   string
}

type port struct {
	Number     int            `json:"number"`
	State      string         `json:"state"`
	Physical   string         `json:"physical_state"`
	LinkLayer  string         `json:"link_layer"`
	Rate       string         `json:"rate"`
	Interfaces []netInterface `json:"interfaces"`
	GIDs       []gid          `json:"gids"`
}

type netInterface struct {
	Name      string   `json:"name"`
	Up        bool     `json:"up"`
	MTU       int      `json:"mtu"`
	RoCEMTU   int      `json:"roce_mtu,omitempty"` // the largest RoCE payload that fits MTU
	Addresses []string `json:"addresses"`
}

type gid struct {
	Index     int    `json:"index"`
	GID       string `json:"gid"`
	Type      string `json:"type,omitempty"`
	Interface string `json:"interface,omitempty"`
	Address   string `json:"address,omitempty"` // the IP address that it stands for, on RoCE
}

type testRun struct {
	Address string  `json:"address"`
	Checks  []check `json:"checks"`
	Limits  *limits `json:"limits,omitempty"`
}

type limits struct {
	Queue int `json:"max_qp_wr"`
	CQ    int `json:"max_cqe"`
	SRQ   int `json:"max_srq_wr"`
	Reads int `json:"max_read_depth"`
}

type check struct {
	Name   string `json:"name"`
	Passed bool   `json:"passed"`
	Result string `json:"result"`
}

// A pathResult is one way to the dialed address.
type pathResult struct {
	Path  string `json:"path"`
	Works bool   `json:"works"`
	From  string `json:"from,omitempty"`
	Error string `json:"error,omitempty"`
}

type dialResult struct {
	Address   string `json:"address"`
	Connected bool   `json:"connected"`
	Provider  string `json:"provider"` // the one used, or else the one tried first; empty if there is none
	Reason    string `json:"reason"`
}

type problem struct {
	Code    string `json:"code"`
	Warning bool   `json:"warning"` // RDMA works in spite of it
	Cause   string `json:"cause"`
	Fix     string `json:"fix"` // a shell command; a word in capitals is for the user to fill in
	Note    string `json:"note,omitempty"`
}

// add records p. Unless p is a warning, the exit status becomes at least status.
func (r *report) add(status int, p problem) {
	r.Problems = append(r.Problems, p)
	if !p.Warning {
		r.Status = max(r.Status, status)
	}
}
