// The one way in which the page makes elements. A string among the children becomes a text node.

export function element(tag, properties = {}, children = []) {
  const made = document.createElement(tag);
  for (const child of children) made.append(child); // there may be more than a call can take
  return Object.assign(made, properties); // last, as with `dir` set, Chromium takes quadratic time to add children
}

export const byId = (id) => document.getElementById(id);
