version: v2
lint:
  use:
    - STANDARD
  ignore_only:
    # A stream carries the messages of its unary twin.
    RPC_REQUEST_RESPONSE_UNIQUE: [embedserve/v1/rows.proto]
    RPC_REQUEST_STANDARD_NAME: [embedserve/v1/rows.proto]
    RPC_RESPONSE_STANDARD_NAME: [embedserve/v1/rows.proto]
breaking:
  use:
    - FILE
