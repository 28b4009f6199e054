// Unsaved changes to a list of spans, in a form that can be rebased onto a later version of the list.
// A change is {was, to}: every earlier value of its span in this browser (null while it did not exist), and its current
// value (null if deleted).

import { findOverlapping, sortByStart } from "./spans.js";

export const TIME_RESOLUTION_S = 1e-6; // Label files store times to six decimals.
const keyCache = new WeakMap();

/** Returns a string that is equal for equal spans. */
export function getKey(span) {
  if (!span) return null;
  if (!keyCache.has(span))
    keyCache.set(span, `${span.start.toFixed(6)} ${span.end.toFixed(6)} ${span.score} ${span.label}`);
  return keyCache.get(span);
}

const indexByKey = (spans) => new Map(spans.map((span) => [getKey(span), span]));

/** Returns whether `span` overlaps any of the ordered, disjoint `spans`. */
export const overlapsAny = (spans, { start, end }) =>
  findOverlapping(spans, start + TIME_RESOLUTION_S, end - TIME_RESOLUTION_S).length > 0;

/** Returns `changes` after more [from, to] steps. The steps on one span form one change, which applies atomically. */
export function appendSteps(changes, steps) {
  const result = new Set(changes);
  const changesByValue = new Map(changes.map((change) => [getKey(change.to), change]));
  const deletions = new Map(changes.filter(({ to }) => !to).map((change) => [getKey(change.was.at(-1)), change]));
  for (const [from, to] of steps) {
    const earlier = from ? changesByValue.get(getKey(from)) : deletions.get(getKey(to));
    result.delete(earlier);
    result.add({ was: [...(earlier?.was ?? []), from], to });
  }
  return [...result];
}

/**
 * Applies `changes` to `base`. Returns the resulting `spans`, the changes that were `applied`, and the `conflicts`:
 * changes whose span was modified elsewhere or, if spans must be `disjoint`, whose new position is occupied.
 * A change that `base` already contains is in neither list.
 */
export function rebaseChanges(base, changes, disjoint) {
  const baseByKey = indexByKey(base);
  const findOrigin = ({ was }) => was.findLast((span) => baseByKey.has(getKey(span)));
  const modifiesBase = (change) => findOrigin(change) && getKey(findOrigin(change)) !== getKey(change.to);
  const vacatedKeys = new Set(changes.filter(modifiesBase).map((change) => getKey(findOrigin(change))));
  const isContained = (change) => {
    if (modifiesBase(change)) return false;
    if (change.to) return baseByKey.has(getKey(change.to)) && !vacatedKeys.has(getKey(change.to));
    return change.was[0] === null || !overlapsAny(base, change.was[0]);
  };
  const pending = changes.filter((change) => !isContained(change));
  let applied = pending.filter((change) => findOrigin(change) || change.was.includes(null));
  if (disjoint) applied = removeMutualConflicts(applied, findOrigin);
  // A conflicting change leaves its span in place, which may in turn conflict with another change.
  for (;;) {
    const replacedKeys = new Set(applied.map((change) => getKey(findOrigin(change))));
    const retained = base.filter((span) => !replacedKeys.has(getKey(span)));
    const retainedByKey = indexByKey(retained);
    const valid = applied.filter(
      ({ to }) => !disjoint || !to || retainedByKey.has(getKey(to)) || !overlapsAny(retained, to),
    );
    if (valid.length === applied.length) {
      const spans = sortByStart([
        ...indexByKey([...retained, ...applied.map(({ to }) => to).filter(Boolean)]).values(),
      ]);
      const appliedSet = new Set(applied);
      return { spans, applied, conflicts: pending.filter((change) => !appliedSet.has(change)) };
    }
    applied = valid;
  }
}

/** Drafts from several tabs can overlap, or modify the same span differently. The first change of each such set wins. */
function removeMutualConflicts(changes, findOrigin) {
  const valuesByOrigin = new Map();
  const consistent = changes.filter((change) => {
    const originKey = getKey(findOrigin(change));
    if (!valuesByOrigin.has(originKey)) valuesByOrigin.set(originKey, getKey(change.to));
    return originKey === null || valuesByOrigin.get(originKey) === getKey(change.to);
  });
  const overlappingKeys = new Set();
  let previousEnd = 0;
  for (const span of sortByStart([...indexByKey(consistent.map(({ to }) => to).filter(Boolean)).values()])) {
    if (span.start < previousEnd - TIME_RESOLUTION_S) overlappingKeys.add(getKey(span));
    else previousEnd = span.end;
  }
  return consistent.filter(({ to }) => !overlappingKeys.has(getKey(to)));
}

/** Returns `spans`, with the objects of `existing` where they are equal, because a drag may refer to one. */
export function reuseObjects(spans, existing) {
  const existingByKey = indexByKey(existing);
  return spans.map((span) => existingByKey.get(getKey(span)) ?? span);
}
