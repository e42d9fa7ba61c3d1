// The wire protocol of docs/protocol.md: signed frames over NATS, and their retries.

import { createPrivateKey, createPublicKey, randomBytes, sign, verify } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import * as nats from "@nats-io/transport-node";

const PATIENCE_MS = 10_000; // For a call and all its retries. The protocol allows 60 s.
const ATTEMPT_MS = 2_000;
const SIGNATURE_LENGTH = 86;

export interface Credentials {
  name: string;
  bus: { url: string; ca: string | null; jwt: string; seed: string };
  private_key: string;
  public_key: string;
  broker: { issuer: string; keys: string[] };
}

export interface Decided {
  id: string;
  token: string | null;
  decision: {
    outcome: "agreed" | "partial" | "rejected";
    findings: { severity: string; code: string; item: string; message: string }[];
  };
}

/** A `failed` reply. Silence counts as one too, with the code `no_answer`. */
export class Failure extends Error {
  constructor(
    readonly kind: "invalid" | "unavailable" | "denied",
    readonly code: string,
    message: string,
    readonly retryAfterMs = 0,
  ) {
    super(`${code}: ${message}`);
  }
}

export const publicJwk = (x: string) => ({ kty: "OKP", crv: "Ed25519", x });
const randomId = () => randomBytes(16).toString("hex");
const inContext = (purpose: string, json: Buffer) =>
  Buffer.concat([Buffer.from(`capneg.v1.${purpose}\n`), json]);

export class Broker {
  private constructor(
    private readonly bus: nats.NatsConnection,
    private readonly me: Credentials,
  ) {}

  static async connect(me: Credentials): Promise<Broker> {
    const bus = await nats.connect({
      servers: me.bus.url,
      authenticator: nats.jwtAuthenticator(me.bus.jwt, Buffer.from(me.bus.seed)),
      inboxPrefix: `capneg.v1.to.${me.name}.inbox`,
      tls: me.bus.ca === null ? undefined : { ca: me.bus.ca },
    });
    return new Broker(bus, me);
  }

  async close(): Promise<void> {
    // Draining sends a last `give_up`, but needs a server.
    await this.bus.drain().catch(() => this.bus.close());
  }

  /** The Ed25519 public keys that grants are signed with. */
  async listKeys(): Promise<string[]> {
    return (await this.retry(() => this.ask<{ keys: string[] }>("list_keys", {}))).keys;
  }

  /** The broker's decision, which has no token if it is a refusal. */
  async negotiate(provider: string, request: object): Promise<Decided> {
    // Attempts that repeat these two get the same grant, whichever worker answers.
    const fresh = () => ({ key: randomId(), started: Date.now() });
    let negotiation = fresh();
    return this.retry(async () => {
      try {
        return await this.ask<Decided>("negotiate", { provider, request, ...negotiation });
      } catch (error) {
        if (error instanceof Failure && error.code === "changed") negotiation = fresh();
        throw error;
      }
    });
  }

  private async retry<Reply>(attempt: () => Promise<Reply>): Promise<Reply> {
    const deadline = Date.now() + PATIENCE_MS;
    for (let ceiling = 50; ; ceiling = Math.min(2 * ceiling, 1_000)) {
      try {
        return await attempt();
      } catch (error) {
        if (!(error instanceof Failure) || error.kind !== "unavailable") throw error;
        const pause = error.retryAfterMs + Math.random() * ceiling;
        if (error.code === "handshake_timeout" || Date.now() + pause >= deadline) {
          if (error.code !== "no_answer") {
            this.bus.publish(this.subject("give_up"), this.frame("give_up", randomId(), {}));
          }
          throw error;
        }
        await sleep(pause);
      }
    }
  }

  private async ask<Reply>(type: string, fields: object): Promise<Reply> {
    const nonce = randomId();
    const answer = await this.bus
      .request(this.subject(type), this.frame(type, nonce, fields), { timeout: ATTEMPT_MS })
      .catch((error: Error) => {
        const silence = error instanceof nats.TimeoutError || error instanceof nats.RequestError;
        throw silence ? new Failure("unavailable", "no_answer", error.message) : error;
      });
    const reply = JSON.parse(this.unframe(Buffer.from(answer.data)));
    if (reply.nonce !== nonce) throw new Error("the reply is to another message");
    if (reply.type === "failed") {
      const message = reply.field ? `${reply.field}: ${reply.message}` : reply.message;
      throw new Failure(reply.error, reply.code, message, 1_000 * (reply.retry_after ?? 0));
    }
    return reply;
  }

  private subject(type: string): string {
    return `capneg.v1.from.${this.me.name}.${type}`;
  }

  private frame(type: string, nonce: string, fields: object): Buffer {
    const { name, broker, private_key, public_key } = this.me;
    const sent = Date.now();
    const deadline = sent + ATTEMPT_MS;
    const envelope = { v: 1, type, broker: broker.issuer, agent: name, nonce, sent, deadline };
    const json = Buffer.from(JSON.stringify({ ...envelope, ...fields }));
    const jwk = { ...publicJwk(public_key), d: private_key };
    const key = createPrivateKey({ format: "jwk", key: jwk });
    const signature = sign(null, inContext("message", json), key).toString("base64url");
    return Buffer.concat([Buffer.from(`${signature}\n`), json]);
  }

  /** The frame's JSON, if the broker signed it. */
  private unframe(frame: Buffer): string {
    const signature = Buffer.from(frame.toString("ascii", 0, SIGNATURE_LENGTH), "base64url");
    const json = frame.subarray(SIGNATURE_LENGTH + 1);
    const keys = this.me.broker.keys
      .map(publicJwk)
      .map((jwk) => createPublicKey({ format: "jwk", key: jwk }));
    if (!keys.some((key) => verify(null, inContext("reply", json), key, signature))) {
      throw new Error("the broker did not sign the reply");
    }
    return json.toString();
  }
}
