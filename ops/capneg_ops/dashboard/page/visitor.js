// Who is looking. Every reply says so, and the page offers only what that role may do.

import { badge, byId, el, show } from "./dom.js";

let role = "viewer";

export function setVisitor(operator) {
  role = operator.role;
  show(byId("visitor"), el("span.unseen", "Signed in as "), el("strong", operator.name), " ", badge(role));
}

export const mayRespond = () => role !== "viewer";
