// Reads a request from each line of its input, and prints the pooled rows. Its variables are those
// of main.js.
//
//   echo '{"films": {"keys": [7, 42], "offsets": [0, 2], "mean": true}}' | node rank.js

const { createInterface } = require("node:readline");
const { settingsFromEnvironment } = require("./connection");
const { Ranker } = require("./ranker");

function asKey(given) {
  if (typeof given === "string" ? /^-?\d+$/.test(given) : Number.isSafeInteger(given)) return BigInt(given);
  throw new Error(`a key must be an integer, in a string if it is large; got ${JSON.stringify(given)}`);
}

async function main() {
  const ranker = new Ranker(settingsFromEnvironment());
  const withKeys = (name, value) => (name === "keys" && Array.isArray(value) ? value.map(asKey) : value);
  const withArrays = (_, value) => (value instanceof Float32Array ? [...value] : value);
  try {
    for await (const line of createInterface({ input: process.stdin, crlfDelay: Infinity })) {
      if (!line.trim()) continue;
      const pooled = await ranker.pool(JSON.parse(line.trim(), withKeys));
      console.log(JSON.stringify(pooled, withArrays));
    }
  } finally {
    ranker.close();
    process.stdin.destroy();
  }
}

main().catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
