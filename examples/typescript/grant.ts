// Verifying a grant as docs/protocol.md says. This knows nothing of revocations.

import { calculateJwkThumbprint, createLocalJWKSet, jwtVerify } from "jose";
import { publicJwk } from "./broker.js";

// Without `ancestors` and `agreed_digest`, so a delegated or very large grant is denied.
const CLAIMS = ["ver", "iss", "sub", "aud", "jti", "iat", "exp", "cnf", "digests", "agreed"];
const TERMS = [
  ...["protocol", "options", "features", "limits", "tools", "skills", "ttl_seconds", "scope"],
  ...["endpoints", "tool_digests"],
];

export interface Claims {
  ver: number;
  jti: string;
  agreed: { tools: string[]; ttl_seconds: number };
}

export async function verifyGrant(
  token: string,
  keys: string[],
  expected: { issuer: string; provider: string; holder: string },
): Promise<Claims> {
  const jwks = await Promise.all(
    keys.map(publicJwk).map(async (jwk) => ({ ...jwk, kid: await calculateJwkThumbprint(jwk) })),
  );
  const { payload } = await jwtVerify<Claims>(token, createLocalJWKSet({ keys: jwks }), {
    algorithms: ["EdDSA"],
    typ: "capneg-grant+jwt",
    issuer: expected.issuer,
    audience: expected.provider,
    subject: expected.holder,
    requiredClaims: CLAIMS,
  });
  if (payload.ver !== 1) throw new Error(`the grant has version ${payload.ver}`);
  denyUnknown(payload, CLAIMS);
  denyUnknown(payload.agreed, TERMS);
  return payload;
}

/** What a verifier does not know may be a restriction. */
function denyUnknown(object: object, known: string[]): void {
  const unknown = Object.keys(object).find((name) => !known.includes(name));
  if (unknown !== undefined) throw new Error(`the grant has ${unknown}, which is unknown here`);
}
