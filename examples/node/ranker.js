// Reads pooled rows of several tables straight from the shards, as cluster.proto describes.

const { setTimeout: sleep } = require("node:timers/promises");
const { Connection, refusal, status } = require("./connection");
const { combine, split } = require("./pooling");
const { Shard } = require("./shard");

const FIRST_PAUSE_MS = 10;
const LONGEST_PAUSE_MS = 500;
const OUTAGES = [status.UNAVAILABLE, status.DEADLINE_EXCEEDED];

class Ranker {
  #connection;
  #tables; // by name, all from one ListTables response
  #shards = [];
  #isOutOfDate = true;
  #refreshing;

  constructor(settings) {
    this.#connection = new Connection(settings);
  }

  // `batches` are by table name: see pooling.js. The result has, by name, { rows, version }, where
  // `version` is that of the publish that the rows came from.
  async pool(batches, { timeoutMs = 10_000, maxStalenessS = 0 } = {}) {
    const deadline = Date.now() + timeoutMs;
    let hasMissed = false;
    for (let pauseMs = 0; ; pauseMs = Math.min(LONGEST_PAUSE_MS, 2 * pauseMs || FIRST_PAUSE_MS)) {
      try {
        if (this.#isOutOfDate) await this.#refresh(deadline);
        return await this.#attempt(Object.entries(batches), deadline, maxStalenessS);
      } catch (error) {
        const isFirstMiss = error.code === status.NOT_FOUND && !hasMissed;
        const isOutage = OUTAGES.includes(error.code) && error.reason !== "TOO_STALE";
        hasMissed ||= isFirstMiss;
        if (isFirstMiss || isOutage || error.reason === "STALE_TABLE") this.#isOutOfDate = true;
        else if (error.reason !== "OVERLOADED") throw error;
        const waitMs = (error.retryAfterMs ?? 0) + pauseMs;
        if (Date.now() + waitMs >= deadline) throw error;
        await sleep(waitMs);
      }
    }
  }

  close() {
    this.#shards.forEach((shard) => shard.close());
    this.#connection.close();
  }

  async #attempt(batches, deadline, maxStalenessS) {
    const shards = this.#shards;
    const plans = batches.map(([name, batch]) => {
      const table = this.#tables.get(name);
      if (!table) throw refusal({ code: status.NOT_FOUND, message: `there is no table ${name}` });
      if (table.dtype === "DATA_TYPE_INT32") throw new Error(`table ${name} is int32, and cannot be pooled`);
      return { table, batch, shares: split(batch, shards.length), answers: shards.map(() => []) };
    });
    const ask = async (shard, index) => {
      const own = plans.filter(({ batch, shares }) =>
        batch.keys.length ? shares[index].keys.length : index === 0,
      );
      const reads = own.map(({ table, shares }) =>
        table.deterministic ? { table, keys: shares[index].keys } : { table, ...shares[index] },
      );
      const answers = reads.length ? await shard.lookUp(reads, deadline, maxStalenessS) : [];
      answers.forEach((rows, read) => (own[read].answers[index] = rows));
    };
    await Promise.all(shards.map(ask));
    return Object.fromEntries(
      plans.map(({ table, batch, shares, answers }) => [
        table.name,
        { rows: combine(table, batch, shares, answers), version: Number(table.publishedVersion) },
      ]),
    );
  }

  // One at a time, so that an earlier answer never replaces a later one.
  #refresh(deadline) {
    this.#refreshing ??= this.#fetch(deadline).finally(() => (this.#refreshing = null));
    return this.#refreshing;
  }

  async #fetch(deadline) {
    const connection = this.#connection;
    const [{ tables }, { shards }] = await Promise.all([
      connection.call(connection.tables, "ListTables", {}, deadline),
      connection.call(connection.cluster, "GetShardMap", {}, deadline),
    ]);
    const earlier = this.#shards;
    this.#isOutOfDate = false;
    this.#tables = new Map(tables.map((table) => [table.name, table]));
    this.#shards = shards.map(
      (address) =>
        earlier.find((shard) => shard.instance === address.instance && !shard.isBroken) ??
        new Shard(connection, address),
    );
    earlier.filter((shard) => !this.#shards.includes(shard)).forEach((shard) => shard.close());
  }
}

module.exports = { Ranker };
