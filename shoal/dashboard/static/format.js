// Numbers, sizes and times, in words.

export const whole = (value) => Math.round(value).toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (number, noun, plural = `${noun}s`) =>
  `${whole(number)} ${number === 1 ? noun : plural}`;

export function figure(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-4)) return value.toExponential(2);
  return size < 1000 ? String(Number(value.toPrecision(4))) : whole(value);
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(size || 1) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))}\u00a0${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function span(seconds) {
  if (seconds < 0.9995) return seconds ? `${Number((1000 * seconds).toPrecision(3))} ms` : "0 s";
  if (seconds < 100) return `${Math.round(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${(seconds / 3600).toFixed(1)} h`;
  return `${whole(seconds / 86400)} days`;
}

export function clock(unixTime) {
  const date = new Date(1000 * unixTime);
  const today = date.toDateString() === new Date().toDateString();
  const style = today ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" };
  return date.toLocaleString([], { ...style, hourCycle: "h23" });
}
