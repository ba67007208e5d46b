// The rows of GitHub's tables.

import { element } from "./dom.js";
import { inline } from "./inline.js";

const MAX_COLUMNS = 64; // short rows are filled up, so a little text could otherwise make very many cells

/** Each column's `text-align`, or null if the two lines do not begin a table. */
export function alignments(head, underline) {
  if (!head.includes("|") || /^\s*-\s/.test(underline)) return null;
  const marks = cells(underline);
  if (!marks.length || marks.length > MAX_COLUMNS || !marks.every((mark) => /^:?-+:?$/.test(mark))) return null;
  return marks.length === cells(head).length ? marks.map(alignment) : null;
}

export function row(tag, line, aligns) {
  const texts = cells(line);
  const made = aligns.map((align, column) => {
    const cell = element(tag, { dir: "auto" }, inline(texts[column] ?? "", { isCell: true }));
    cell.style.textAlign = align;
    return cell;
  });
  return element("tr", {}, made);
}

function alignment(mark) {
  if (mark.endsWith(":")) return mark.startsWith(":") ? "center" : "right";
  return mark.startsWith(":") ? "left" : "";
}

function cells(line) {
  const texts = line.trim().split(/(?<!\\)\|/);
  if (texts[0] === "") texts.shift();
  if (texts.at(-1) === "") texts.pop();
  return texts.map((text) => text.trim().replaceAll("\\|", "|"));
}
