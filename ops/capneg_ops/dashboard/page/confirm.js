// Answering a call that waits for a person: the call, two buttons, and a question.

import { post } from "./api.js";
import { announce, byId, el, show, wholeId } from "./dom.js";
import { duration, moment } from "./format.js";
import { mayRespond } from "./visitor.js";

const dialog = byId("answer");
let chosen = null;

const title = ({ holder, provider, tool }) => [holder, " calls ", el("code", tool), " on ", provider];

/** Never clipped or redacted, as this is what a person agrees to. */
const exact = (call) => el("pre.exact", call.arguments);

export function waitingCall(call, now) {
  const button = (verb, confirms) => {
    const attributes = {
      "aria-label": `${verb} the call of ${call.holder} to ${call.tool}`,
      "data-key": `${verb} ${call.id}`,
      click: () => ask(call, verb, confirms),
    };
    return el(confirms ? "button" : "button.danger", attributes, verb);
  };
  const lapses = `lapses in ${duration(call.expires_at - now)}`;
  return el(
    "li",
    el(
      "header",
      el("h3", title(call)),
      wholeId(call.id),
      el("span.muted", { title: moment(call.expires_at) }, lapses),
      mayRespond() && [button("Refuse", false), button("Confirm", true)],
    ),
    exact(call),
  );
}

function ask(call, verb, confirms) {
  chosen = { id: call.id, confirms };
  show(byId("answer-title"), `${verb} this call?`);
  const effect = confirms
    ? `It can pass once, until ${moment(call.expires_at)}, and may do so at once.`
    : "The agent is told so. This cannot be undone.";
  show(byId("answer-what"), el("p", title(call)), exact(call), el("p", effect));
  show(byId("answer-problem"));
  show(byId("answer-send"), `${verb} call`);
  byId("answer-send").classList.toggle("danger", !confirms);
  dialog.showModal();
  dialog.scrollTop = 0;
}

byId("answer-cancel").addEventListener("click", () => dialog.close());

dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  byId("answer-send").disabled = true;
  try {
    announce(`The call is ${(await post("confirm", chosen)).state}.`);
    dialog.close();
  } catch (error) {
    show(byId("answer-problem"), `That failed: ${error.message}.`);
  } finally {
    byId("answer-send").disabled = false;
    dispatchEvent(new Event("changed"));
  }
});
