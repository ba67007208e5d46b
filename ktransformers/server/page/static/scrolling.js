// Keeps the end of the chat in view, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

const scroller = byId("scroller");

export function toEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

export function following(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  change();
  if (wasAtEnd) toEnd();
}
