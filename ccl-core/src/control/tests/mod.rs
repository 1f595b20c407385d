mod messages;
mod sessions;
mod streams;
