// Local storage for the served directory, such as edits that the server does not have yet.

let keyPrefix = "";

export function setStorageScope(workspace) {
  keyPrefix = `machinear ${workspace.id} `;
}

export const loadValue = (key) => JSON.parse(localStorage.getItem(keyPrefix + key));

/** Stores a JSON value; null removes it. If the quota is exceeded, the value is not stored. */
export function storeValue(key, value) {
  try {
    if (value === null) localStorage.removeItem(keyPrefix + key);
    else localStorage.setItem(keyPrefix + key, JSON.stringify(value));
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
  }
}

export const listStoredKeys = (prefix) =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(keyPrefix + prefix))
    .map((key) => key.slice(keyPrefix.length));
