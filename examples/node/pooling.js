// "SPLITTING KEYS" and "POOLING" of cluster.proto. There is no I/O here.
//
// A batch is { keys, offsets, weights, mean }. Keys are BigInts, and bag b has those from
// offsets[b] up to offsets[b + 1]. The last two fields are optional.

const u64 = (value) => BigInt.asUintN(64, value);

function shardOf(key, shardCount) {
  let z = u64(key + 0x9e3779b97f4a7c15n);
  z = u64((z ^ (z >> 30n)) * 0xbf58476d1ce4e5b9n);
  z = u64((z ^ (z >> 27n)) * 0x94d049bb133111ebn);
  z ^= z >> 31n;
  return Number(((z >> 32n) * BigInt(shardCount)) >> 32n);
}

// Shards see only their shares, so they cannot tell that the whole is wrong.
function check({ keys, offsets, weights, mean }) {
  const rises = offsets.every((at, bag) => Number.isInteger(at) && at >= (offsets[bag - 1] ?? 0));
  if (!rises || offsets[0] !== 0 || offsets.at(-1) !== keys.length) {
    throw new Error("offsets must rise from 0 to the number of keys");
  }
  if (keys.some((key) => typeof key !== "bigint" || key < -(2n ** 63n) || key >= 2n ** 64n)) {
    throw new Error("a key must be a BigInt of 64 bits");
  }
  if (weights && (mean || weights.length !== keys.length)) {
    throw new Error("weights go with sums only, one per key");
  }
}

// By shard, the bags with only its keys left in them. `positions` are those keys' in the batch.
function split(batch, shardCount) {
  check(batch);
  const { keys, offsets, weights } = batch;
  const shares = Array.from({ length: shardCount }, () => ({ positions: [], offsets: [0] }));
  for (let bag = 0; bag < offsets.length - 1; bag++) {
    for (let at = offsets[bag]; at < offsets[bag + 1]; at++) {
      shares[shardOf(keys[at], shardCount)].positions.push(at);
    }
    for (const share of shares) share.offsets.push(share.positions.length);
  }
  return shares.map((share) => ({
    ...share,
    keys: share.positions.map((at) => keys[at]),
    weights: weights && share.positions.map((at) => weights[at]),
  }));
}

// One Float32Array per bag. `answers` are by shard, and empty where it was not asked: its share's
// rows in a deterministic table, and its sums in any other. A Float32Array rounds what it stores.
function combine(table, batch, shares, answers) {
  const { keys, offsets, weights, mean } = batch;
  const totals = offsets.slice(1).map(() => new Float32Array(table.dim));
  const add = (bag, row, weight = 1) =>
    row.forEach((value, i) => (totals[bag][i] += Math.fround(value * Math.fround(weight))));

  if (table.deterministic) {
    const rows = new Array(keys.length);
    answers.forEach((own, shard) => own.forEach((row, i) => (rows[shares[shard].positions[i]] = row)));
    totals.forEach((_, bag) => {
      for (let at = offsets[bag]; at < offsets[bag + 1]; at++) add(bag, rows[at], weights?.[at]);
    });
  } else {
    for (const sums of answers) sums.forEach((sum, bag) => add(bag, sum));
  }
  if (!mean) return totals;
  const paddingKey = table.paddingKey === undefined ? null : u64(BigInt(table.paddingKey));
  return totals.map((total, bag) => {
    const counted = keys.slice(offsets[bag], offsets[bag + 1]).filter((key) => u64(key) !== paddingKey);
    return total.map((value) => value / Math.max(1, counted.length));
  });
}

module.exports = { combine, shardOf, split };
