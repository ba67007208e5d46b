// The one way in which the page makes elements. A string among the children becomes a text node.

export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child); // there may be more than a call can take
  return made;
}

export const byId = (id) => document.getElementById(id);
