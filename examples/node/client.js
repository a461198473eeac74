// Writes and reads through the gateway. It needs nothing but protos/.

const { randomBytes } = require("node:crypto");
const { setTimeout: sleep } = require("node:timers/promises");
const { Connection, refusal, status } = require("./connection");

const TIMEOUT_MS = 10_000;
const MOST_TRIES = 8;
const FIRST_PAUSE_MS = 100;
const PASSING = [status.UNAVAILABLE, status.DEADLINE_EXCEEDED, status.ABORTED];

class Client {
  #connection;
  #onRetry;
  #writer = randomBytes(16);
  #sequence = 0;
  #lastPush = Promise.resolve();

  constructor(settings, onRetry = () => {}) {
    this.#connection = new Connection(settings);
    this.#onRetry = onRetry;
  }

  async createTable(name, dim) {
    const request = { table: { name, dim }, existOk: true };
    return (await this.#retrying(() => this.#call("tables", "CreateTable", request))).table;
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
    const response = await this.#retrying(() => this.#call("rows", "Lookup", request));
    const [{ rows, dim }] = response.results;
    return keys.map((_, i) => rows.slice(i * dim, (i + 1) * dim));
  }

  close() {
    this.#connection.close();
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
      const options = { deadline: Date.now() + TIMEOUT_MS };
      const stream = this.#connection.rows.PushStream(this.#connection.metadata(), options);
      stream.on("error", reject);
      stream.on("data", ({ error }) => (error ? reject(refusal(error)) : resolve()));
      stream.end(request);
    });
  }

  #call(service, method, request) {
    const connection = this.#connection;
    return connection.call(connection[service], method, request, Date.now() + TIMEOUT_MS);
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
