// Negotiate for one tool and call it, through `capneg sidecar`. This needs nothing but `fetch`.

const base = process.env.SIDECAR;
const [provider, tool, json = "{}", scope] = process.argv.slice(2);
if (!base || !tool) {
  console.error("usage: SIDECAR=URL npx tsx call.ts PROVIDER TOOL [ARGUMENTS [SCOPE]]");
  process.exit(2);
}

const EXIT_CODES: Record<number, number> = { 400: 2, 503: 3 };

async function post<Answer>(route: string, body: object): Promise<Answer> {
  const response = await fetch(`${base}v1/${route}`, { method: "POST", body: JSON.stringify(body) });
  const answer = await response.json();
  if (!response.ok) {
    console.log(`${answer.error.code}: ${answer.error.message}`);
    process.exit(EXIT_CODES[response.status] ?? 1);
  }
  return answer;
}

const request = { ttl: "5m", require: { tools: [tool], scope: scope && JSON.parse(scope) } };
const grant = await post<{ id: string }>("negotiate", { provider, request });
const call = { grant: grant.id, tool, arguments: JSON.parse(json) };
const { result } = await post<{ result: unknown }>("call", call);
console.log(JSON.stringify(result));
