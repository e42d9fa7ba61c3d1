// Calls to the dashboard's server, and the token that they carry.

import { setVisitor } from "./visitor.js";

const FORMAT = 1;
const PATIENCE = 20_000;
// One host may serve several dashboards, each under its own path.
const TOKEN = `token${location.pathname.slice(0, -1)}`;

export class Refused extends Error {}

/** Move the token from the address into the tab's storage, so that a copied link lacks it. */
export function takeToken() {
  const given = new URLSearchParams(location.search).get("token");
  if (given === null) return;
  setToken(given);
  history.replaceState(null, "", location.pathname + location.hash);
}

export const hasToken = () => /^[!-~]+$/.test(sessionStorage.getItem(TOKEN) ?? "");

export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

async function call(path, options = {}) {
  if (!hasToken()) throw new Refused();
  const headers = { authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` };
  const signal = AbortSignal.timeout(PATIENCE);
  const response = await fetch(`api/${path}`, { ...options, headers, signal }).catch(() => {
    throw new Error("the dashboard's server does not answer");
  });
  if (response.status === 401) throw new Refused("the token is no longer accepted");
  const body = await response.json().catch(() => {
    throw new Error(`the server answered with status ${response.status}`);
  });
  if (body.format !== FORMAT) throw new Error("capneg was upgraded; reload this page");
  if (!response.ok) throw new Error(body.error.message, { cause: body.error.code });
  setVisitor(body.operator);
  return body;
}

export function get(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return call(`${path}?${new URLSearchParams(given)}`);
}

export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });
