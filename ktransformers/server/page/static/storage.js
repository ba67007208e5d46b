// Records in the browser's storage, which may be damaged, full or forbidden. The page works without it.

// Every later release must go on reading version 1. A new field needs no new version.
const VERSION = 1;

/** `area` is "localStorage" or "sessionStorage". It goes by name, as even getting hold of it can throw. */
export function load(area, name) {
  try {
    const record = JSON.parse(window[area].getItem(`ktransformers.${name}`));
    return record.version === VERSION ? record : {};
  } catch {
    return {};
  }
}

export function save(area, name, record) {
  try {
    window[area].setItem(`ktransformers.${name}`, JSON.stringify({ version: VERSION, ...record }));
  } catch (error) {
    console.warn(`Could not keep the ${name}: ${error.message}`);
  }
}

export const asText = (stored) => (typeof stored === "string" ? stored : "");
