version: "2"

run:
  tests: true
  build-tags: [e2e]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - gocritic
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
    - wastedassign
  settings:
    # Imports point down: each layer lists all that its non-test code may import.
    depguard:
      rules:
        verbs:
          list-mode: strict
          files: ["**/verbs/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
        gate-and-codec:
          list-mode: strict
          files: ["**/internal/epoch/*.go", "**/codec/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
        memory:
          list-mode: strict
          files: ["**/internal/mem/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - golang.org/x/sys
            - github.com/goxprt/xprt/verbs$
        providers:
          list-mode: strict
          files: ["**/verbs/soft/**", "**/verbs/ibv/**", "**/verbs/verbstest/**", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - golang.org/x/sys
            - github.com/valyala/bytebufferpool
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/internal/mem
        queues:
          list-mode: strict
          files: ["**/recvpool/*.go", "**/sendctx/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/internal/epoch
        link:
          list-mode: strict
          files: ["**/internal/link/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/internal/epoch
            - github.com/goxprt/xprt/internal/fifo
            - github.com/goxprt/xprt/internal/mem
            - github.com/goxprt/xprt/recvpool
            - github.com/goxprt/xprt/sendctx
        resume:
          list-mode: strict
          files: ["**/internal/resume/*.go", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - go.uber.org/atomic
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/verbs/ibv
            - github.com/goxprt/xprt/verbs/soft
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/internal/link
        transport:
          list-mode: strict
          files: ["**/transport/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - github.com/valyala/bytebufferpool
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/sendctx
            - github.com/goxprt/xprt/internal/rawconn
            - github.com/goxprt/xprt/internal/fifo
            - github.com/goxprt/xprt/internal/mem
            - github.com/goxprt/xprt/internal/link
            - github.com/goxprt/xprt/internal/resume
        fifo:
          list-mode: strict
          files: ["**/internal/fifo/*.go", "!$test"]
          allow:
            - $gostd
        region:
          list-mode: strict
          files: ["**/internal/region/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/internal/fifo
            - github.com/goxprt/xprt/internal/mem
            - github.com/goxprt/xprt/internal/link
        oncrdma:
          list-mode: strict
          files: ["**/internal/oncrdma/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/sendctx
            - github.com/goxprt/xprt/internal/fifo
            - github.com/goxprt/xprt/internal/link
            - github.com/goxprt/xprt/internal/quota
            - github.com/goxprt/xprt/internal/region
            - github.com/goxprt/xprt/internal/resume
            - github.com/goxprt/xprt/internal/wire
        rawconn:
          list-mode: strict
          files: ["**/internal/rawconn/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/goxprt/xprt/sendctx
            - github.com/goxprt/xprt/internal/link
            - github.com/goxprt/xprt/internal/resume
        quota:
          list-mode: strict
          files: ["**/internal/quota/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/goxprt/xprt/internal/fifo
        wire:
          list-mode: strict
          files: ["**/internal/wire/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/internal/quota
        bulk:
          list-mode: strict
          files: ["**/internal/bulk/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/sendctx
            - github.com/goxprt/xprt/internal/rawconn
            - github.com/goxprt/xprt/internal/fifo
            - github.com/goxprt/xprt/internal/link
            - github.com/goxprt/xprt/internal/quota
            - github.com/goxprt/xprt/internal/region
            - github.com/goxprt/xprt/internal/wire
        calls:
          list-mode: strict
          files: ["**/internal/calls/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/goxprt/xprt/verbs$
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/internal/rawconn
            - github.com/goxprt/xprt/internal/fifo
            - github.com/goxprt/xprt/internal/link
            - github.com/goxprt/xprt/internal/quota
            - github.com/goxprt/xprt/internal/region
            - github.com/goxprt/xprt/internal/bulk
            - github.com/goxprt/xprt/internal/wire
        onctcp:
          list-mode: strict
          files: ["**/internal/onctcp/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/internal/rawconn
            - github.com/goxprt/xprt/internal/quota
            - github.com/goxprt/xprt/internal/wire
        rpc:
          list-mode: strict
          files: ["**/transport/rpc/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/internal/fifo
            - github.com/goxprt/xprt/internal/mem
            - github.com/goxprt/xprt/internal/link
            - github.com/goxprt/xprt/internal/region
            - github.com/goxprt/xprt/internal/resume
            - github.com/goxprt/xprt/internal/rawconn
            - github.com/goxprt/xprt/internal/oncrdma
            - github.com/goxprt/xprt/internal/bulk
            - github.com/goxprt/xprt/internal/calls
            - github.com/goxprt/xprt/internal/onctcp
            - github.com/goxprt/xprt/internal/quota
            - github.com/goxprt/xprt/internal/wire
            - github.com/goxprt/xprt/transport$
        typed:
          list-mode: strict
          files: ["**/transport/rpc/typed/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/stellar/go-xdr
            - github.com/valyala/bytebufferpool
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/transport/rpc$
        xgrpc:
          list-mode: strict
          files: ["**/transport/rpc/xgrpc/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/atomic
            - google.golang.org/genproto/googleapis/rpc/status
            - google.golang.org/grpc
            - google.golang.org/protobuf
            - github.com/goxprt/xprt/internal/wire
            - github.com/goxprt/xprt/transport$
            - github.com/goxprt/xprt/transport/rpc$
        xotel:
          list-mode: strict
          files: ["**/transport/rpc/xotel/*.go", "!$test"]
          allow:
            - $gostd
            - go.opentelemetry.io/otel$
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/codes
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/propagation
            - go.opentelemetry.io/otel/trace
            - github.com/goxprt/xprt/codec
            - github.com/goxprt/xprt/transport$
            - github.com/goxprt/xprt/transport/rpc$
        all-but-xotel:
          list-mode: lax
          files: ["$all", "!**/transport/rpc/xotel/*.go", "!$test"]
          deny:
            - pkg: go.opentelemetry.io
              desc: xotel alone links OpenTelemetry
        stand-in:
          list-mode: strict
          files: ["**/internal/standin/**", "!$test"]
          allow:
            - $gostd
            - github.com/goxprt/xprt/internal/standin
        programs:
          list-mode: lax
          files: ["**/bench/**", "**/cmd/**", "**/examples/**"]
          allow:
            - github.com/goxprt/xprt/internal/standin # the card that bench measures on
            - github.com/goxprt/xprt/internal/cable # and what it shares with tests
            - github.com/goxprt/xprt/internal/child
            - github.com/goxprt/xprt/internal/differ
            - github.com/goxprt/xprt/internal/emptypoll
            - github.com/goxprt/xprt/internal/port
          deny:
            - pkg: github.com/goxprt/xprt/internal
              desc: programs use the public API alone
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,*testing.B,testing.TB" }]
        - name: error-naming
        - name: error-strings
        - name: indent-error-flow
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
        - name: var-naming
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [github.com/goxprt/xprt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
