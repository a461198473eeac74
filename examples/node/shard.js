// One LookupStream to one shard, which all callers share, and the packed form of its messages.

const { refusal, status } = require("./connection");

class Shard {
  #service;
  #stream;
  #awaited = new Map();
  #lastId = 0;
  #failure;

  // `address` is a ShardAddress.
  constructor(connection, address) {
    const host = address.host.includes(":") ? `[${address.host}]` : address.host || connection.host;
    const metadata = connection.metadata();
    metadata.set("embedserve-shard", address.instance);
    this.instance = address.instance;
    // Not grpc-js's shared connections, each of which could carry only 8 of these streams.
    const options = { "grpc.use_local_subchannel_pool": 1 };
    const target = `${host}:${address.streamPort || address.port}`;
    this.#service = connection.open("RowService", target, options);
    this.#stream = this.#service.LookupStream(metadata);
    this.#stream.on("data", (response) => this.#receive(response));
    this.#stream.on("error", (error) => this.#fail(error));
    this.#stream.on("end", () => this.close());
  }

  get isBroken() {
    return Boolean(this.#failure);
  }

  // For each read, its rows as Float32Arrays. A read is { table, keys, offsets, weights }, and is
  // pooled if it has offsets.
  lookUp(reads, deadline, maxStalenessS) {
    if (this.#failure) return Promise.reject(this.#failure);
    const id = String(++this.#lastId);
    const timeoutMs = Math.max(1, deadline - Date.now());
    let timer;
    return new Promise((resolve, reject) => {
      const late = { code: status.DEADLINE_EXCEEDED, message: "a shard did not answer in time" };
      timer = setTimeout(() => reject(refusal(late)), timeoutMs);
      this.#awaited.set(id, { resolve, reject, rows: reads.map(() => []) });
      this.#stream.write({ id, timeoutMs, maxStalenessS, ...pack(reads) });
    }).finally(() => {
      clearTimeout(timer);
      this.#awaited.delete(id);
    });
  }

  close() {
    this.#fail(refusal({ code: status.UNAVAILABLE, message: "a shard's stream has ended" }));
  }

  #receive({ id, error, results, payload, more }) {
    const request = this.#awaited.get(id);
    if (!request) return; // it came too late
    if (error) return request.reject(refusal(error));
    for (const { read, firstKey, dim, packedRows } of results) {
      const values = unpack(payload, packedRows);
      for (let row = 0; row * dim < values.length; row++) {
        request.rows[read][Number(firstKey) + row] = values.subarray(row * dim, (row + 1) * dim);
      }
    }
    if (!more) request.resolve(request.rows);
  }

  #fail(error) {
    if (this.#failure) return;
    this.#failure = error;
    for (const request of this.#awaited.values()) request.reject(error);
    this.#stream.cancel();
    this.#service.close();
  }
}

// Typed arrays have the machine's byte order, which is taken to be little-endian.
function pack(reads) {
  const pieces = [];
  let offset = 0;
  const place = (array) => {
    pieces.push(Buffer.from(array.buffer));
    offset += array.byteLength;
    return { offset: offset - array.byteLength, length: array.byteLength };
  };
  const messages = reads.map(({ table: { name, id, version }, keys, offsets, weights }) => ({
    table: { name, id, version },
    packedKeys: place(BigInt64Array.from(keys)),
    bags: offsets && {
      packedOffsets: place(BigInt64Array.from(offsets, BigInt)),
      packedWeights: weights && place(Float32Array.from(weights)),
    },
  }));
  return { reads: messages, payload: Buffer.concat(pieces) };
}

function unpack(payload, { offset, length, dtype }) {
  // A copy, which is aligned.
  const { buffer } = new Uint8Array(payload.subarray(Number(offset), Number(offset) + Number(length)));
  if (dtype === "DATA_TYPE_FLOAT32") return new Float32Array(buffer);
  const halves = new Uint16Array(buffer);
  if (dtype === "DATA_TYPE_FLOAT16") return Float32Array.from(halves, widenFloat16);
  return new Float32Array(Uint32Array.from(halves, (bfloat16) => bfloat16 << 16).buffer);
}

function widenFloat16(bits) {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, bits & 1023];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

module.exports = { Shard };
