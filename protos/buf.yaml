version: v2
lint:
  use:
    - STANDARD
  ignore_only:
    # A stream carries the messages of its unary twin, and a shard those of its gateway.
    RPC_REQUEST_RESPONSE_UNIQUE: &twins
      - embedserve/v1/changes.proto
      - embedserve/v1/retrieval.proto
      - embedserve/v1/rows.proto
    RPC_REQUEST_STANDARD_NAME: *twins
    RPC_RESPONSE_STANDARD_NAME: *twins
breaking:
  use:
    - FILE
