// Ask a provider for some tools, and verify the grant.

import { readFile } from "node:fs/promises";
import { Broker, type Credentials, Failure } from "./broker.js";
import { verifyGrant } from "./grant.js";

const [path, provider, ...tools] = process.argv.slice(2);
if (tools.length === 0) {
  console.error("usage: npx tsx agent.ts CREDENTIALS PROVIDER TOOL...");
  process.exit(2);
}

const me: Credentials = JSON.parse(await readFile(path, "utf8"));
const broker = await Broker.connect(me);
try {
  const request = { agent: me.name, protocols: [{ name: "mcp" }], ttl: "5m", require: { tools } };
  const { token, decision } = await broker.negotiate(provider, request);
  console.log(decision.outcome);

  if (token === null) {
    for (const { severity, item, code } of decision.findings) {
      if (severity === "error") console.log(`${item}: ${code}`);
    }
    process.exitCode = 1;
  } else {
    const expected = { issuer: me.broker.issuer, provider, holder: me.name };
    const { jti, agreed } = await verifyGrant(token, await broker.listKeys(), expected);
    console.log(`verified grant ${jti}: ${agreed.tools.join(", ")} for ${agreed.ttl_seconds} s`);
  }
} catch (error) {
  if (!(error instanceof Failure)) throw error;
  console.error(error.message);
  process.exitCode = 3;
} finally {
  await broker.close();
}
