// Links. Only web and mail addresses become one.

import { element } from "./dom.js";

/** Null for any other address. */
export function link(address, children = [address]) {
  if (!/^(?:https?:\/\/|mailto:)/i.test(address)) return null;
  const made = element("a", { href: address, target: "_blank", rel: "noopener noreferrer" }, children);
  for (const inner of made.querySelectorAll("a")) inner.replaceWith(inner.textContent);
  return made;
}

/** Of an address in running text, without the punctuation and brackets of the sentence around it. */
export function bareAddress(candidate) {
  let unopened = candidate.split(")").length - candidate.split("(").length;
  let end = candidate.length;
  while (".,:;!?'*_~".includes(candidate[end - 1]) || (candidate[end - 1] === ")" && unopened-- > 0)) end--;
  return candidate.slice(0, end);
}
