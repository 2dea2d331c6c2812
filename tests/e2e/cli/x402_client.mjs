// x402's own JavaScript client, as it comes. Run as: node x402_client.mjs URL KEY SCHEME ORDER
import { createRequire } from "node:module";

const require = createRequire(`${process.env.X402_MODULES}/`);
const { wrapFetchWithPayment, x402Client } = require("@x402/fetch");
const { BatchSettlementEvmScheme } = require("@x402/evm/batch-settlement/client");
const { ExactEvmScheme } = require("@x402/evm/exact/client");
const { privateKeyToAccount } = require("viem/accounts");

const [url, key, name, order] = process.argv.slice(2);
const scheme = new (name === "exact" ? ExactEvmScheme : BatchSettlementEvmScheme)(privateKeyToAccount(key));
const pay = wrapFetchWithPayment(fetch, new x402Client().register("eip155:*", scheme).setSpendControls(false));

const jobs = [];
for (let n = 0; n < 2; n++) {
  const bought = await pay(`${url}/v1/jobs`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: order,
  });
  if (bought.status !== 201) throw new Error(`${bought.status} ${await bought.text()}`);
  const at = url + (await bought.json()).url;
  const job = await (await fetch(`${at}?wait_s=60`)).json();
  const text = async (path) => (await fetch(`${at}/${path}`)).text();
  jobs.push({ ...job, logs: await text("logs"), out: await text("outputs/out"), receipt: await text("receipt") });
}
const refund = name === "exact" ? null : await scheme.refund(`${url}/v1/jobs`);
console.log(JSON.stringify({ jobs, refund }));
