mod messages;
mod streams;
