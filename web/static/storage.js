// What the browser keeps for this tab and user. Signing out erases it, in every tab.

const IMAGE_DATABASE = "corral-images";
// A closed tab cannot erase its images, so the next playground does once they are this old.
const IMAGE_LIFE_MS = 24 * 3600 * 1000;
const unsaved = new Set();
const signOuts = new BroadcastChannel("corral-sign-out");
const ofUser = (key) => `${document.documentElement.dataset.user} ${key}`;

signOuts.addEventListener("message", forgetAll);

// When the browser's storage is full or turned off, leaving the page would lose something.
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

export function remember(key, value) {
  try {
    sessionStorage.setItem(ofUser(key), JSON.stringify(value));
    unsaved.delete(key);
  } catch {
    unsaved.add(key);
  }
}

export function recall(key) {
  try {
    return JSON.parse(sessionStorage.getItem(ofUser(key)));
  } catch {
    return null;
  }
}

export function forget(key) {
  unsaved.delete(key);
  if (recall(key)) sessionStorage.removeItem(ofUser(key));
}

export function forgetInEveryTab() {
  signOuts.postMessage(null);
  return forgetAll();
}

async function forgetAll() {
  document.dispatchEvent(new Event("signedout"));
  unsaved.clear();
  await withImages((store) => store.clear());
  try {
    sessionStorage.clear();
  } catch {
    // Storage is turned off, so it holds nothing.
  }
}

/** Images are too large for sessionStorage. An id begins with the time, so that old ones sort first. */
export async function rememberImage(image) {
  const id = `${Date.now()} ${Math.random()}`;
  if ((await withImages((store) => store.put({ ...image, id }, id))) === null) unsaved.add(id);
  return { ...image, id };
}

/** Those that are still there. */
export async function recallImages(ids) {
  return (await Promise.all(ids.map((id) => withImages((store) => store.get(id))))).filter(Boolean);
}

export function forgetImage({ id }) {
  unsaved.delete(id);
  return withImages((store) => store.delete(id));
}

export function forgetOldImages() {
  return withImages((store) => store.delete(IDBKeyRange.upperBound(`${Date.now() - IMAGE_LIFE_MS}`)));
}

/** Resolves to the request's result, or to null if it failed. */
function withImages(action) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open(IMAGE_DATABASE);
    opening.onupgradeneeded = () => opening.result.createObjectStore("images");
    opening.onerror = reject;
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("images", "readwrite");
      const request = action(transaction.objectStore("images"));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = reject;
      opening.result.close();
    };
  }).catch(() => null);
}
