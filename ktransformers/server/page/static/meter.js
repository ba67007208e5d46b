// Times an answer, and words the line under it.

export class Meter {
  #start = performance.now();
  #first;
  #last;
  #usage;
  #finish;

  note({ choices: [choice], usage }) {
    this.#usage ??= usage; // a chunk may hold any number of tokens, so only this can count them
    if (!choice) return;
    this.#last = performance.now();
    this.#first ??= this.#last;
    this.#finish = choice.finish_reason;
  }

  /** For an answer that has come to its end. */
  summary(maxTokens, context) {
    const tokens = this.#usage.completion_tokens;
    const seconds = (this.#last - this.#first) / 1000;
    const parts = [
      tokens === 1 ? "1 token" : `${tokens} tokens`,
      tokens > 1 && seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`,
      `first after ${((this.#first - this.#start) / 1000).toFixed(1)} s`,
      this.#finish === "length" && this.#limit(maxTokens, context),
    ];
    return parts.filter(Boolean).join(" · ");
  }

  #limit(maxTokens, context) {
    if (this.#usage.completion_tokens === maxTokens) return "cut off by Max tokens";
    return this.#usage.total_tokens === context ? "the context is full" : "cut off by the server's limit";
  }
}
