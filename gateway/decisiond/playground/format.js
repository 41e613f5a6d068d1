// Numbers as people read them.

export const count = (number) => number.toLocaleString("en");

export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
