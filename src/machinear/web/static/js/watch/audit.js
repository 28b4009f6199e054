// The audit trail: who acknowledged, shelved or marked an alarm or set a threshold, and their notes.

import { getLiveJson } from "../api.js";
import { buildLink, createRenderer, h } from "../dom.js";
import { capitalize, formatTimestamp } from "../format.js";
import { renderCard } from "../widgets.js";

const PAGE_SIZE = 8;
const MAX_NOTE_LENGTH = 1000; // The server's limit.

export const createNoteInput = () => h("input", { maxlength: MAX_NOTE_LENGTH, placeholder: "For the audit trail" });

/** Returns the `element`, and `update` to fetch its entries. `filter` may have a `sensor` or an `alarm` id. */
export function createAuditTrail(filter = {}) {
  const element = h("div.audit");
  let offset = 0;

  function renderEntry({ time, user, origin, sensor, alarm, description, note }) {
    const alarmLink = alarm && !filter.alarm && h("a", { href: buildLink("alarm", { id: alarm }) }, `alarm ${alarm}`);
    const context = [
      formatTimestamp(time),
      `${user ?? "unnamed user"} (${origin})`,
      !filter.sensor && !filter.alarm && sensor,
    ];
    return h(
      "li",
      h("small", context.filter(Boolean).join(" · "), alarmLink && [" · ", alarmLink]),
      h("span", capitalize(description)),
      note && h("q", note),
    );
  }

  function renderPageButton(text, newOffset, isEnabled) {
    const onclick = () => {
      offset = newOffset;
      update();
    };
    return h("button.small", { disabled: !isEnabled, onclick }, text);
  }

  const showEntries = createRenderer(element, ({ entries }) => {
    const hasOlder = entries.length > PAGE_SIZE;
    const buttons = [
      renderPageButton("Later", offset - PAGE_SIZE, offset > 0),
      renderPageButton("Earlier", offset + PAGE_SIZE, hasOlder),
    ];
    const list = h("ul", entries.slice(0, PAGE_SIZE).map(renderEntry));
    return entries.length > 0 && renderCard("Audit trail", list, (hasOlder || offset > 0) && h(".row", buttons));
  });

  async function update() {
    const requestedOffset = offset;
    const entries = await getLiveJson("audit", { ...filter, offset, limit: PAGE_SIZE + 1 });
    if (requestedOffset === offset) showEntries({ entries, offset });
  }

  return { element, update };
}
