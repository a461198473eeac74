// Adds to three rows of a table, then prints them. It takes the command line's own variables:
//
//   npm install
//   EMBEDSERVE_CA=tls.crt EMBEDSERVE_TOKEN=... node main.js [TABLE]

const { Client } = require("./client");
const { settingsFromEnvironment } = require("./connection");

async function main(name = "from-node") {
  const onRetry = (error) => console.error(`retrying after: ${error.message}`);
  const client = new Client(settingsFromEnvironment(), onRetry);
  try {
    const table = await client.createTable(name, 2);
    const keys = [7n, -1n, 2n ** 53n + 1n];
    await client.add(table, keys, [[1, 2], [3, 4], [5, 6]]);
    await client.add(table, [7n], [[0.5, 0.5]]);
    console.log(JSON.stringify(await client.get(table, keys)));
  } finally {
    client.close();
  }
}

main(process.argv[2]).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
