// What both clients need: the services of protos/, credentials, and unary calls.

const { readFileSync } = require("node:fs");
const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const { loadSync } = require("@grpc/proto-loader");

const files = ["cluster", "rows", "tables"].map((name) => `embedserve/v1/${name}.proto`);
const services = grpc.loadPackageDefinition(
  loadSync(files, {
    includeDirs: [path.join(__dirname, "../../protos")],
    longs: String, // a JavaScript number cannot hold every 64-bit key
    enums: String,
    defaults: true,
  }),
).embedserve.v1;

// The command line's own variables.
function settingsFromEnvironment() {
  const setting = (name) => process.env[`EMBEDSERVE_${name}`];
  const pem = (name) => (setting(name) ? readFileSync(setting(name)) : null);
  return {
    address: setting("ADDRESS") ?? "localhost:50051",
    token: setting("TOKEN"),
    tls: ["1", "true"].includes(setting("TLS")),
    ca: pem("CA"),
    cert: pem("CERT"),
    key: pem("CERT_KEY"),
    serverName: setting("SERVER_NAME"),
  };
}

class Connection {
  #credentials;
  #options;
  #token;

  // `ca`, and `cert` and `key` for mutual TLS, are PEM in Buffers. Any of them implies `tls`.
  constructor({ address, token, tls, ca, cert, key, serverName }) {
    this.host = address.slice(0, address.lastIndexOf(":"));
    const isSecure = tls || ca || cert || serverName;
    const { createSsl, createInsecure } = grpc.credentials;
    this.#credentials = isSecure ? createSsl(ca, key, cert) : createInsecure();
    // Shards present the gateway's certificate.
    this.#options = isSecure ? { "grpc.ssl_target_name_override": serverName ?? this.host } : {};
    this.#token = token;
    this.tables = this.open("TableService", address);
    const shared = { channelOverride: this.tables.getChannel() };
    this.rows = this.open("RowService", address, shared);
    this.cluster = this.open("ClusterService", address, shared);
  }

  open(service, address, options = {}) {
    return new services[service](address, this.#credentials, { ...this.#options, ...options });
  }

  metadata() {
    const metadata = new grpc.Metadata();
    if (this.#token) metadata.set("authorization", `Bearer ${this.#token}`);
    return metadata;
  }

  // `deadline` is a time, as from Date.now().
  call(service, method, request, deadline) {
    return new Promise((resolve, reject) => {
      service[method](request, this.metadata(), { deadline }, (error, response) =>
        error ? reject(error) : resolve(response),
      );
    });
  }

  close() {
    this.tables.close();
  }
}

// A response's `error` field, as an exception.
const refusal = (error) => Object.assign(new Error(), error);

module.exports = { Connection, refusal, settingsFromEnvironment, status: grpc.status };
