package codec

// xprt's own program, which no handler sees.
const (
	ExtensionProgram = 0x3f787072
	ExtensionVersion = 1
	// ProcGreeting opens a connection. It takes and returns a Greeting.
	ProcGreeting = 0
	// ProcAdmission takes and returns nothing, once the server has admitted the client.
	ProcAdmission = 1
	// ProcReadExport takes Extents. It returns an ExportResult, and if that is good their bytes as bulk data.
	ProcReadExport = 2
	// ProcWriteExport takes Extents and their bytes as bulk data, and returns an ExportResult.
	ProcWriteExport = 3
)

// IsExtensionCall reports whether msg starts a call of the given procedure of ExtensionProgram.
func IsExtensionCall(msg []byte, procedure uint32) bool {
	return len(msg) >= 24 && be.Uint32(msg[12:]) == ExtensionProgram && IsCall(msg) &&
		be.Uint32(msg[16:]) == ExtensionVersion && be.Uint32(msg[20:]) == procedure
}
