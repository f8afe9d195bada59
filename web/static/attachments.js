// The images that go with the next message: picked, pasted or dropped.

import { element } from "./messages.js";
import { forgetImage, rememberImage } from "./storage.js";

const THUMBNAIL_PIXELS = 320;
const megabytes = (bytes) => `${Number((bytes / 2 ** 20).toFixed(1))} MB`;

export class Attachments {
  /** Each has an `id`, a `name`, a data `url` and a small `picture`. */
  images = [];
  /** Settles once every file given so far is attached or refused. */
  reading = Promise.resolve();

  constructor(form, onChange) {
    this.onChange = onChange;
    const { attach, message } = form.elements;
    this.picker = form.querySelector("#image-files");
    this.list = form.querySelector("#attachments");
    this.problems = form.querySelector("#attachment-problems");
    this.message = message;

    attach.addEventListener("click", () => this.picker.click());
    this.picker.addEventListener("change", () => {
      this.add([...this.picker.files]);
      this.picker.value = "";
    });
    message.addEventListener("paste", (event) => {
      // Office programs also put an image of copied text on the clipboard. Paste the text then.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.add([...files]);
    });
    // The whole page accepts drops: otherwise the browser would open the file, and lose the conversation.
    for (const type of ["dragover", "drop"]) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        if (type === "drop") this.add([...event.dataTransfer.files]);
      });
    }
  }

  add(files) {
    this.problems.replaceChildren();
    this.reading = this.reading.then(async () => {
      for (const file of files) {
        try {
          const image = await this.read(file);
          this.show([...this.images, image]);
        } catch (error) {
          this.problems.append(element("p", "error", `${file.name} ${error.message}.`));
        }
      }
    });
  }

  take() {
    const { images } = this;
    this.problems.replaceChildren();
    this.show([]);
    return images;
  }

  show(images) {
    this.images = images;
    this.list.replaceChildren(...images.map((image) => element("li", "", thumbnail(image), this.removeButton(image))));
    this.onChange();
  }

  removeButton(image) {
    const button = Object.assign(element("button", "small", "Remove"), { type: "button" });
    button.setAttribute("aria-label", `Remove ${image.name}`);
    button.addEventListener("click", () => {
      this.show(this.images.filter((other) => other !== image));
      forgetImage(image);
      this.message.focus();
    });
    return button;
  }

  async read(file) {
    const { maxBytes, maxCount } = this.picker.dataset;
    const notAnImage = new Error("is not a PNG, JPEG, WebP, GIF or BMP image");
    if (!this.picker.accept.split(",").includes(file.type)) throw notAnImage;
    if (file.size > maxBytes) throw new Error(`is too large: the limit is ${megabytes(maxBytes)}`);
    if (this.images.length >= maxCount) throw new Error(`is over the limit: a message may have ${maxCount} images`);
    const whole = await createImageBitmap(file).catch(() => Promise.reject(notAnImage));
    const picture = shrink(whole, Math.min(1, THUMBNAIL_PIXELS / Math.max(whole.width, whole.height)));
    whole.close();
    return rememberImage({ name: file.name, url: await dataUrl(file), picture });
  }
}

/** A canvas, since the content security policy allows no data URL in an `img`. */
export function thumbnail({ name, picture }) {
  const canvas = Object.assign(element("canvas", "thumbnail"), { width: picture.width, height: picture.height, title: name });
  canvas.getContext("2d").putImageData(picture, 0, 0);
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", name);
  return canvas;
}

function shrink(source, scale) {
  const [width, height] = [source.width, source.height].map((side) => Math.ceil(side * scale));
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  context.drawImage(source, 0, 0, width, height);
  return context.getImageData(0, 0, width, height);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error("cannot be read")));
    reader.readAsDataURL(file);
  });
}
