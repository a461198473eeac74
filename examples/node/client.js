// A client for embedserve that needs nothing but protos/.

const { randomBytes } = require("node:crypto");
const path = require("node:path");
const { setTimeout: sleep } = require("node:timers/promises");
const grpc = require("@grpc/grpc-js");
const { loadSync } = require("@grpc/proto-loader");

const { RowService, TableService } = grpc.loadPackageDefinition(
  loadSync(["embedserve/v1/rows.proto", "embedserve/v1/tables.proto"], {
    includeDirs: [path.join(__dirname, "../../protos")],
    longs: String, // a JavaScript number cannot hold every 64-bit key
    defaults: true,
  }),
).embedserve.v1;

const TIMEOUT_MS = 10_000;
const MOST_TRIES = 8;
const FIRST_PAUSE_MS = 100;
const PASSING = [grpc.status.UNAVAILABLE, grpc.status.DEADLINE_EXCEEDED, grpc.status.ABORTED];

class Client {
  #tables;
  #rows;
  #metadata = new grpc.Metadata();
  #onRetry;
  #writer = randomBytes(16);
  #sequence = 0;
  #lastPush = Promise.resolve();

  // `ca`, and `cert` and `key` for mutual TLS, are PEM in Buffers.
  constructor(address, { token, ca, cert, key, serverName, onRetry = () => {} }) {
    const tls = grpc.credentials.createSsl(ca, key, cert);
    const options = serverName ? { "grpc.ssl_target_name_override": serverName } : {};
    this.#tables = new TableService(address, tls, options);
    this.#rows = new RowService(address, tls, { channelOverride: this.#tables.getChannel() });
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
    this.#onRetry = onRetry;
  }

  async createTable(name, dim) {
    const request = { table: { name, dim }, existOk: true };
    return (await this.#retrying(() => this.#call(this.#tables, "CreateTable", request))).table;
  }

  // Adds each of `rows` to its key's row, once, however many tries that takes.
  add(table, keys, rows) {
    const update = {
      table: { id: table.id },
      operation: "OPERATION_ADD",
      keys: keys.map(String),
      values: rows.flat(),
    };
    // A writer's next push may start only once its last is acknowledged.
    const push = this.#lastPush.then(() => this.#push(update));
    this.#lastPush = push.catch(() => {
      this.#writer = randomBytes(16); // after giving a push up
      this.#sequence = 0;
    });
    return push;
  }

  async get(table, keys) {
    const request = { reads: [{ table: { id: table.id }, keys: keys.map(String) }] };
    const response = await this.#retrying(() => this.#call(this.#rows, "Lookup", request));
    const [{ rows, dim }] = response.results;
    return keys.map((_, i) => rows.slice(i * dim, (i + 1) * dim));
  }

  close() {
    this.#tables.close();
  }

  #push(update) {
    const ticket = {
      writer: this.#writer,
      sequence: ++this.#sequence,
      lastPart: true,
      firstSentMs: Date.now(),
    };
    return this.#retrying((retry) => this.#send({ updates: [update], ticket: { ...ticket, retry } }));
  }

  // On a stream, a refusal and its retry hint are plain fields of the response.
  #send(request) {
    return new Promise((resolve, reject) => {
      const stream = this.#rows.PushStream(this.#metadata, { deadline: Date.now() + TIMEOUT_MS });
      stream.on("error", reject);
      stream.on("data", ({ error }) => (error ? reject(Object.assign(new Error(), error)) : resolve()));
      stream.end(request);
    });
  }

  #call(service, method, request) {
    return new Promise((resolve, reject) => {
      const options = { deadline: Date.now() + TIMEOUT_MS };
      service[method](request, this.#metadata, options, (error, response) =>
        error ? reject(error) : resolve(response),
      );
    });
  }

  async #retrying(attempt) {
    for (let failures = 0; ; failures++) {
      try {
        return await attempt(failures > 0);
      } catch (error) {
        const passing = PASSING.includes(error.code) || error.reason === "OVERLOADED";
        if (!passing || failures + 1 === MOST_TRIES) throw error;
        this.#onRetry(error);
        await sleep(error.retryAfterMs || FIRST_PAUSE_MS * 2 ** failures);
      }
    }
  }
}

module.exports = { Client };
