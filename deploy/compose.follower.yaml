# Adds a follower, on port 50052. Give it after compose.yaml.
services:
  follower:
    extends: { file: compose.yaml, service: embedserve }
    environment:
      EMBEDSERVE_FOLLOW: embedserve:50051
      EMBEDSERVE_FOLLOW_TLS_CA: /etc/embedserve/secrets/tls.crt
      EMBEDSERVE_FOLLOW_SERVER_NAME: localhost # which make-secrets always puts in the certificate
      EMBEDSERVE_LISTEN: 0.0.0.0:50052
      EMBEDSERVE_FIRST_SHARD_PORT: 9700
      EMBEDSERVE_FIRST_STREAM_PORT: 9800
    env_file: [secrets/follower.env]
    ports: !override
      - ${PUBLISH_ON:-127.0.0.1}:50052:50052
      - ${PUBLISH_ON:-127.0.0.1}:9700-9701:9700-9701
      - ${PUBLISH_ON:-127.0.0.1}:9800-9801:9800-9801
    volumes: !override [follower:/var/lib/embedserve]

volumes:
  follower:
