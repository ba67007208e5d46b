// A question and its answer, as data and as they are shown.

import { copyButton } from "./copy.js";
import { element } from "./dom.js";
import { Markdown } from "./markdown.js";
import { following } from "./scrolling.js";
import { asText } from "./storage.js";

const REST = 4; // times as long as a drawing took, so that even an endless paragraph leaves the page responsive

export class Turn {
  #reasoning = new Markdown();
  #answer = new Markdown();
  #label = element("summary", {}, ["Thinking"]);
  #fold = element("details", { hidden: true, open: true }, [this.#label, this.#reasoning.node]);
  #isFoldTouched = false;
  #onRegenerate;
  #timer = null;
  #restsUntil = 0;

  constructor(question, onRegenerate) {
    this.record = { question, reasoning: "", answer: "", note: "Stopped", error: "" }; // as a reload should find it
    this.node = element("article", { className: "turn", ariaBusy: "true" }, [
      element("p", { className: "question", dir: "auto" }, [question]),
      this.#fold,
      element("div", { className: "answer" }, [this.#answer.node]),
    ]);
    this.#onRegenerate = onRegenerate;
    this.#label.onclick = () => (this.#isFoldTouched = true);
  }

  static restored({ question, reasoning, answer, note, error }, onRegenerate) {
    const turn = new Turn(question, onRegenerate);
    turn.add(asText(reasoning), asText(answer));
    turn.end({ note: asText(note), error: asText(error) });
    return turn;
  }

  get isEmpty() {
    return !this.record.reasoning && !this.record.answer;
  }

  add(reasoning = "", answer = "") {
    this.record.reasoning += reasoning;
    this.record.answer += answer;
    this.#reasoning.add(reasoning);
    this.#answer.add(answer);
    this.#timer ??= setTimeout(() => this.#drawAndRest(), this.#restsUntil - performance.now());
  }

  end({ note = "", error = "" }) {
    clearTimeout(this.#timer);
    Object.assign(this.record, { note, error });
    this.#reasoning.end();
    this.#answer.end();
    this.#draw();
    this.#label.textContent = "Reasoning";
    this.node.append(
      element("p", { className: "error" }, [error]),
      element("div", { className: "actions" }, [
        copyButton(() => this.record.answer),
        element("button", { type: "button", className: "regenerate", onclick: this.#onRegenerate }, ["Regenerate"]),
        element("span", { className: "note" }, [note]),
      ]),
    );
    this.node.ariaBusy = "false";
  }

  #drawAndRest() {
    const start = performance.now();
    following(() => this.#draw());
    const now = performance.now();
    this.#restsUntil = now + REST * (now - start);
    this.#timer = null;
  }

  #draw() {
    this.#reasoning.draw();
    this.#answer.draw();
    this.#fold.hidden = !this.#reasoning.node.hasChildNodes();
    if (!this.record.answer) return;
    this.#label.textContent = "Reasoning";
    if (!this.#isFoldTouched) this.#fold.open = false;
  }
}
