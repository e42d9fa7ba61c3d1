// Revoking: a button, a question, and a word on how it went.

import { post } from "./api.js";
import { announce, byId, el, show } from "./dom.js";
import { plural } from "./format.js";
import { mayRespond } from "./visitor.js";

const dialog = byId("revoke");
let chosen = null;

export function revokeButton(grant) {
  const { id, holder, provider, descendants } = grant;
  const attributes = {
    "aria-label": `Revoke the grant of ${holder} on ${provider}`,
    // Part of the element, so that a redraw replaces a button whose question has changed.
    "data-descendants": descendants,
    "data-key": `revoke ${id}`,
    click: () => ask(grant),
  };
  return mayRespond() && el("button.danger", attributes, "Revoke");
}

function ask(grant) {
  chosen = grant;
  const { id, holder, provider, descendants } = grant;
  const others = descendants ? `the ${plural(descendants, "grant")}` : "any grant";
  show(
    byId("revoke-what"),
    [el("strong", holder), " loses grant ", el("code", id.slice(0, 8)), " on ", el("strong", provider)],
    `. That also ends ${others} derived from it, and cannot be undone.`,
  );
  show(byId("revoke-problem"));
  byId("reason").value = "";
  dialog.showModal();
}

byId("keep").addEventListener("click", () => dialog.close());

dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  byId("confirm").disabled = true;
  try {
    const order = { grant_id: chosen.id, reason: byId("reason").value };
    const { revoked, settled } = await post("revoke", order);
    const news = revoked.length ? `${plural(revoked.length, "grant")} ended.` : "It was revoked already.";
    announce(settled ? news : `${news} No worker has followed this up yet; one will.`);
    dialog.close();
    dispatchEvent(new Event("changed"));
  } catch (error) {
    show(byId("revoke-problem"), `That failed: ${error.message}.`);
  } finally {
    byId("confirm").disabled = false;
  }
});
